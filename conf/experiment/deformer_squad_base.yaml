# @package _global_
# DeFormer's settings for squad with BERT base.
defaults:
  - common/deformer
  - override /model: bert_base
  - override /distill: squad
  - override /task: squad

lr: 5.0e-5
epochs: 3
data:
  max_length: 320
task:
  query_length: 25
distill:
  sep_layers: 9
