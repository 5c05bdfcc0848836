# @package _global_
# Your own questions, contexts and answers: give data.train=FILE.
defaults:
  - family/span

task:
  name: qa
