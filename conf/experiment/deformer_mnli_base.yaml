# @package _global_
# DeFormer's settings for mnli with BERT base. The paper does best here without a teacher.
defaults:
  - common/deformer
  - override /model: bert_base
  - override /distill: labels_only
  - override /task: mnli

lr: 5.0e-5
epochs: 3
data:
  max_length: 120
task:
  query_length: 32
distill:
  sep_layers: 9
