# @package _global_
# A small synthetic task that ships with bertlab: does a note mention a fruit, a bird, a tool?
defaults:
  - family/classification
  - override /model: bert_tiny

epochs: 4
task:
  name: mentions
  labels: ["no", "yes"]
  metrics: [accuracy, f1]
  pairs: true
  bundled: true
  source:
    name: mentions
    folders: [mentions]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
