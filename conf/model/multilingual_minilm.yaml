defaults:
  - common/keys
  - _self_

name: multilingual_minilm
base: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
default_lr: 1.0e-4
