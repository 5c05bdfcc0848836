# @package _global_
# DeFormer's settings for mnli with BERT large. The paper does best here without a teacher.
defaults:
  - common/deformer
  - override /model: bert_large_wwm
  - override /distill: labels_only
  - override /task: mnli

lr: 1.0e-5
epochs: 2
data:
  max_length: 120
task:
  query_length: 32
distill:
  sep_layers: 20
