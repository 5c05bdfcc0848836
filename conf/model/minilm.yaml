defaults:
  - common/keys
  - _self_

name: minilm
base: sentence-transformers/all-MiniLM-L6-v2
default_lr: 1.0e-4
