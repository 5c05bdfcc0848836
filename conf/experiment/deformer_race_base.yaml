# @package _global_
# DeFormer's settings for race with BERT base.
defaults:
  - common/deformer
  - override /model: bert_base
  - override /distill: race
  - override /task: race

lr: 5.0e-5
epochs: 3
data:
  max_length: 512
task:
  query_length: 128 # the paper's 30 can cut the option away
distill:
  sep_layers: 9
