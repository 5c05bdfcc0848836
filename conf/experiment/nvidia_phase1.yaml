# @package _global_
# Phase 1 of NVIDIA's BERT large with LAMB. Prepare shards with max_length=128 next_sentence=true.
defaults:
  - override /model: bert_large
  - override /optim: lamb
  - override /schedule: polynomial
  - override /task: mlm

lr: 6.0e-3
max_steps: 7038
batch_size: 65536
micro_batch_size: auto
precision: 16
validate_every: 200
select: last
schedule:
  from_start: true
  warmup: 0.2843
  power: 0.5
task:
  masking: stored
  next_sentence: true
