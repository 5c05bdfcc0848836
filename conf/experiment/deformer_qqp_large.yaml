# @package _global_
# DeFormer's settings for qqp with BERT large. The paper does best here without a teacher.
defaults:
  - override /model: bert_large
  - override /task: qqp

model:
  pretrained: google-bert/bert-large-uncased-whole-word-masking
lr: 1.0e-5
epochs: 2
batch_size: 32
schedule:
  warmup: 0.15
data:
  max_length: 100
task:
  query_length: 57 # at most half the room is given
distill:
  sep_layers: 20
  positions: restart
  start: pretrained
  alpha: 0
  beta: 0
  gamma: 1
