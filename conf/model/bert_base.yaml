defaults:
  - common/keys
  - _self_

name: bert_base
base: google-bert/bert-base-uncased
