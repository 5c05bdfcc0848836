# @package _global_
# DeFormer's settings for qqp with BERT large. The paper does best here without a teacher.
defaults:
  - common/deformer
  - override /model: bert_large_wwm
  - override /distill: labels_only
  - override /task: qqp

lr: 1.0e-5
epochs: 2
data:
  max_length: 100
task:
  query_length: 57 # at most half the room is given
distill:
  sep_layers: 20
