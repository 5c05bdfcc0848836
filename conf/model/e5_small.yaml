defaults:
  - common/keys
  - _self_

name: e5_small
base: intfloat/e5-small-v2
default_lr: 1.0e-4
