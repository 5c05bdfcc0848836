# @package hydra
# `out` comes before both folders. Where one is empty, bertlab chooses the name.
run:
  dir: ""
sweep:
  dir: ""
  subdir: ""
