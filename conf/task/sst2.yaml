# @package _global_
# GLUE: is the review positive?
defaults:
  - family/classification

task:
  name: sst2
  labels: ["0", "1"]
  aliases: {"0": [negative], "1": [positive]}
  metrics: [accuracy]
  pairs: false
  columns: {text: [sentence], label: [label]}
  submission: {test: SST-2.tsv}
  source:
    name: sst2
    folders: [glue/SST-2, glue_data/SST-2, SST-2]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: sst2/train, dev: sst2/validation, test: sst2/test}
