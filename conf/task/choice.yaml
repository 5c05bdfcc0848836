# @package _global_
# Your own questions with options: give data.train=FILE.
defaults:
  - family/choice

task:
  name: choice
