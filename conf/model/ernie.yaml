defaults:
  - common/keys
  - _self_

name: ernie
base: nghuyong/ernie-1.0-base-zh
