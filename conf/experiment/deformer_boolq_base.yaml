# @package _global_
# DeFormer's settings for boolq with BERT base. The paper does best here without a teacher.
defaults:
  - common/deformer
  - override /model: bert_base
  - override /distill: labels_only
  - override /task: boolq

lr: 5.0e-5
epochs: 3
data:
  max_length: 320
task:
  query_length: 15
distill:
  sep_layers: 9
