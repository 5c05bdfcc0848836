defaults:
  - common/keys
  - _self_

name: mpnet
base: sentence-transformers/all-mpnet-base-v2
