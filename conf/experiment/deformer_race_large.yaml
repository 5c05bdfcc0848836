# @package _global_
# DeFormer's settings for race with BERT large. The paper gives loss weights for base only.
defaults:
  - override /model: bert_large
  - override /task: race

model:
  pretrained: google-bert/bert-large-uncased-whole-word-masking
lr: 1.0e-5
epochs: 2
batch_size: 32
schedule:
  warmup: 0.15
data:
  max_length: 512
task:
  query_length: 128 # the paper's 30 can cut the option away
distill:
  sep_layers: 20
  positions: restart
  start: pretrained
  alpha: 0.4
  beta: 0.4
  gamma: 0.7
