# @package _global_
# DeFormer's settings for race with BERT base.
defaults:
  - override /model: bert_base
  - override /task: race

lr: 5.0e-5
epochs: 3
batch_size: 32
schedule:
  warmup: 0.15
data:
  max_length: 512
task:
  query_length: 128 # the paper's 30 can cut the option away
distill:
  sep_layers: 9
  positions: restart
  start: pretrained
  alpha: 0.4
  beta: 0.4
  gamma: 0.7
