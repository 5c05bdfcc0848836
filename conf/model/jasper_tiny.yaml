# For speech. The architecture is conf/jasper/jasper_tiny.toml, unless model.config names another file.
defaults:
  - common/keys
  - _self_

name: jasper_tiny
base: null
