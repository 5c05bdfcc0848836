# @package _global_
# One batch again and again, without dropout. If train/loss does not approach 0, the model cannot learn it.
defaults:
  - common/plain
  - _self_

max_steps: 100
validate_every: 100
patience: null
select: last
model:
  dropout: 0
data:
  limit: ${batch_size}
