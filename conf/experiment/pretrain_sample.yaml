# @package _global_
# What plain `pretrain.py` runs: a tiny model on the bundled corpus, in about a minute.
defaults:
  - override /model: bert_tiny
  - override /task: mlm

lr: 2.0e-3
epochs: 10
batch_size: 16
validate_every: 50
task:
  bundled: true
