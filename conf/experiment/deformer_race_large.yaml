# @package _global_
# DeFormer's settings for race with BERT large. The paper gives loss weights for base only.
defaults:
  - common/deformer
  - override /model: bert_large_wwm
  - override /distill: race
  - override /task: race

lr: 1.0e-5
epochs: 2
data:
  max_length: 512
task:
  query_length: 128 # the paper's 30 can cut the option away
distill:
  sep_layers: 20
