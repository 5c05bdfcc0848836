# @package _global_
# Your own texts with their entities, as CoNLL columns, tag lists or spans: give data.train=FILE.
defaults:
  - family/tag
  - override /model: auto

epochs: auto
task:
  name: tag
