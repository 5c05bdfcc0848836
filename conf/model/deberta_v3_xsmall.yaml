defaults:
  - common/keys
  - _self_

name: deberta_v3_xsmall
base: cross-encoder/nli-deberta-v3-xsmall
default_lr: 4.5e-5
