# @package _global_
# A fast dev run: one batch is trained on and one is scored.
defaults:
  - default
  - _self_

max_steps: 1
data:
  limit: ${batch_size}
