# @package _global_
# Three epochs on the first examples of each split.
defaults:
  - default
  - _self_

epochs: 3
data:
  limit: 256
