# @package _global_
# DeFormer's settings for boolq with BERT large. The paper does best here without a teacher.
defaults:
  - common/deformer
  - override /model: bert_large_wwm
  - override /distill: labels_only
  - override /task: boolq

lr: 1.0e-5
epochs: 2
data:
  max_length: 320
task:
  query_length: 15
distill:
  sep_layers: 20
