# DeFormer's weights for SQuAD.
defaults:
  - none
  - _self_

alpha: 1.1
beta: 0.5
gamma: 0.7
