# @package _global_
# SQuAD 1.1: the stretch of a passage that answers a question.
defaults:
  - family/span

task:
  name: squad
  unanswerable: false
  source:
    name: squad
    folders: [squad, squad/v1.1]
    files: {train: [train-v1.1.json], dev: [dev-v1.1.json]}
    hub: rajpurkar/squad
    hub_splits: {train: plain_text/train, dev: plain_text/validation}
