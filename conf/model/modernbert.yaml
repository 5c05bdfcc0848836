defaults:
  - common/keys
  - _self_

name: modernbert
base: answerdotai/ModernBERT-base
default_lr: 5.0e-5
