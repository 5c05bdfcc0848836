# @package _global_
# GLUE: are the questions duplicates?
defaults:
  - family/classification

task:
  name: qqp
  labels: ["0", "1"]
  aliases: {"0": [not_duplicate], "1": [duplicate]}
  metrics: [f1, accuracy]
  pairs: true
  columns: {text: [question1], text_pair: [question2], label: [is_duplicate, label]}
  cached: first
  submission: {test: QQP.tsv}
  source:
    name: qqp
    folders: [glue/QQP, glue_data/QQP, QQP]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: qqp/train, dev: qqp/validation, test: qqp/test}
