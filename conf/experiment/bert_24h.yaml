# @package _global_
# BERT large in a day on eight small GPUs (Izsak et al., 2021). Prepare shards with max_length=128.
defaults:
  - override /model: bert_large
  - override /task: mlm

time_budget: 24h
lr: 1.0e-3
batch_size: 4096
micro_batch_size: 32
precision: 16
validate_every: 1000
model:
  pre_ln: true
optim:
  betas: [0.9, 0.98]
  clip_norm: null
schedule:
  warmup: 0.06
task:
  next_sentence: false
