# @package _global_
# DeFormer's settings for qqp with BERT base. The paper does best here without a teacher.
defaults:
  - common/deformer
  - override /model: bert_base
  - override /distill: labels_only
  - override /task: qqp

lr: 5.0e-5
epochs: 3
data:
  max_length: 100
task:
  query_length: 57 # at most half the room is given
distill:
  sep_layers: 9
