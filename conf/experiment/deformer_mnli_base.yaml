# @package _global_
# DeFormer's settings for mnli with BERT base. The paper does best here without a teacher.
defaults:
  - override /model: bert_base
  - override /task: mnli

lr: 5.0e-5
epochs: 3
batch_size: 32
schedule:
  warmup: 0.15
data:
  max_length: 120
task:
  query_length: 32
distill:
  sep_layers: 9
  positions: restart
  start: pretrained
  alpha: 0
  beta: 0
  gamma: 1
