# @package _global_
# DeFormer's settings for squad with BERT large. The paper gives loss weights for base only.
defaults:
  - override /model: bert_large
  - override /task: squad

model:
  pretrained: google-bert/bert-large-uncased-whole-word-masking
lr: 1.0e-5
epochs: 2
batch_size: 32
schedule:
  warmup: 0.15
data:
  max_length: 320
task:
  query_length: 25
distill:
  sep_layers: 20
  positions: restart
  start: pretrained
  alpha: 1.1
  beta: 0.5
  gamma: 0.7
