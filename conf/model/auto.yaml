# minilm or, if its frozen vectors suit your rows clearly better, e5_small or multilingual_minilm.
defaults:
  - common/keys
  - _self_

name: auto
base: sentence-transformers/all-MiniLM-L6-v2
default_lr: 2.0e-4
