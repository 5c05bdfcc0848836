# @package _global_
# Nothing reaches a tracker, and no recipe's length replaces the option's own.
defaults:
  - override /logger: csv

max_steps: null
time_budget: null
log_every: 1
distill:
  epochs: null
