# DeFormer's weights for RACE.
defaults:
  - none
  - _self_

alpha: 0.4
beta: 0.4
gamma: 0.7
