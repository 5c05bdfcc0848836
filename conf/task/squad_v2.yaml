# @package _global_
# SQuAD 2.0: the stretch of a passage that answers a question, if there is one.
defaults:
  - family/span

task:
  name: squad_v2
  unanswerable: true
  source:
    name: squad_v2
    folders: [squad, squad_v2, squad/v2.0]
    files: {train: [train-v2.0.json], dev: [dev-v2.0.json]}
    hub: rajpurkar/squad_v2
    hub_splits: {train: squad_v2/train, dev: squad_v2/validation}
