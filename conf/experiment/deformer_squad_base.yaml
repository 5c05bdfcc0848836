# @package _global_
# DeFormer's settings for squad with BERT base.
defaults:
  - override /model: bert_base
  - override /task: squad

lr: 5.0e-5
epochs: 3
batch_size: 32
schedule:
  warmup: 0.15
data:
  max_length: 320
task:
  query_length: 25
distill:
  sep_layers: 9
  positions: restart
  start: pretrained
  alpha: 1.1
  beta: 0.5
  gamma: 0.7
