# @package _global_
# Your own texts or pairs with a class each: give data.train=FILE.
defaults:
  - family/classification

task:
  name: classify
