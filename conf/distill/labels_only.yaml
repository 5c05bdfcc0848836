# Separated layers with no teacher.
defaults:
  - none
  - _self_

alpha: 0
beta: 0
gamma: 1
