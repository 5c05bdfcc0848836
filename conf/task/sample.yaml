# @package _global_
# A small synthetic task that ships with bertlab: are two sentences about the same topic?
defaults:
  - family/classification
  - override /model: bert_tiny

epochs: 4
task:
  name: sample
  labels: [different, same]
  metrics: [accuracy, f1]
  pairs: true
  bundled: true
  source:
    name: sample
    folders: [pairs]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
