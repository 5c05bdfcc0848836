defaults:
  - adamw
  - _self_

name: lamb
