defaults:
  - common/keys
  - _self_

name: bert_large_wwm
base: google-bert/bert-large-uncased-whole-word-masking
