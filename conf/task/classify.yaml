# @package _global_
# Your own texts or pairs with a class each: give data.train=FILE.
defaults:
  - family/classification
  - override /model: auto

epochs: auto
fit_head: true
data:
  out_of_fold: 3
task:
  name: classify
