# @package _global_
# Your own recordings: give data.train=MANIFEST.
defaults:
  - family/speech
  - override /model: jasper_10x5dr
  - override /optim: novograd

task:
  name: asr
