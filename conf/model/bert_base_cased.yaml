defaults:
  - common/keys
  - _self_

name: bert_base_cased
base: google-bert/bert-base-cased
