# @package _global_
# Continues a published model on the text of your own field, before you fine-tune it.
defaults:
  - override /task: mlm

lr: 5.0e-5
epochs: 3
model:
  pretrained: ${model.base}
schedule:
  warmup: 0.06
task:
  masking: word
  next_sentence: false
