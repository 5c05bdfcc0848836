# @package _global_
# GLUE: how similar are the sentences, from 0 to 5?
defaults:
  - family/regression

task:
  name: stsb
  metrics: [pearson, spearman]
  pairs: true
  columns: {text: [sentence1], text_pair: [sentence2], label: [score, label]}
  submission_range: [0, 5]
  submission: {test: STS-B.tsv}
  source:
    name: stsb
    folders: [glue/STS-B, glue_data/STS-B, STS-B]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: stsb/train, dev: stsb/validation, test: stsb/test}
