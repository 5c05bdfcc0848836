# @package _global_
# LibriSpeech's folders as downloaded. Any other of them can be named, as in split=dev-other.
defaults:
  - family/speech
  - override /model: jasper_10x5dr
  - override /optim: novograd

task:
  name: librispeech
  folders: {train: train-*, dev: dev-clean*, test: test-clean}
