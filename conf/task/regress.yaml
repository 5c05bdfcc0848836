# @package _global_
# Your own texts or pairs with a score each: give data.train=FILE.
defaults:
  - family/regression

task:
  name: regress
