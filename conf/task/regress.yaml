# @package _global_
# Your own texts or pairs with a score each: give data.train=FILE.
defaults:
  - family/regression
  - override /model: auto

epochs: auto
fit_head: true
data:
  out_of_fold: 3
task:
  name: regress
