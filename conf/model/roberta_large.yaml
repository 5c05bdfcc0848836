defaults:
  - common/keys
  - _self_

name: roberta_large
base: FacebookAI/roberta-large
default_lr: 1.0e-5
