# For speech. The architecture is conf/jasper/jasper_10x5dr.toml, unless model.config names another file.
defaults:
  - common/keys
  - _self_

name: jasper_10x5dr
base: null
