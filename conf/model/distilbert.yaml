defaults:
  - common/keys
  - _self_

name: distilbert
base: distilbert/distilbert-base-uncased
