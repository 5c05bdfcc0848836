# @package _global_
# Your own texts or pairs with any number of labels each: give data.train=FILE.
defaults:
  - family/multilabel
  - override /model: auto

epochs: auto
fit_head: true
data:
  out_of_fold: 3
task:
  name: multilabel
