# @package _global_
# GLUE: are the sentences paraphrases?
defaults:
  - family/classification

task:
  name: mrpc
  labels: ["0", "1"]
  aliases: {"0": [not_equivalent], "1": [equivalent]}
  metrics: [f1, accuracy]
  pairs: true
  columns: {text: ["#1 String", sentence1], text_pair: ["#2 String", sentence2], label: [Quality, label]}
  submission: {test: MRPC.tsv}
  source:
    name: mrpc
    folders: [glue/MRPC, glue_data/MRPC, MRPC]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: mrpc/train, dev: mrpc/validation, test: mrpc/test}
