defaults:
  - common/keys
  - _self_

name: bert_large
base: google-bert/bert-large-uncased
