defaults:
  - common/keys
  - _self_

name: roberta_base
base: FacebookAI/roberta-base
