# @package _global_
# ERNIE 1.0: span masking and a next-sentence loss, on its file lists.
defaults:
  - override /model: ernie
  - override /task: mlm

lr: 1.0e-4
max_steps: 1000000
batch_tokens: 8192 # the original has this many on each device
validate_every: 1000
checkpoints:
  snapshot_every: 10000
optim:
  eps: 1.0e-8
  loss_scale: {initial: 102400, growth_interval: 100, backoff: 0.8, max_overflows: 80}
schedule:
  from_start: true
  warmup: 0.005
task:
  masking: span
  next_sentence: true
