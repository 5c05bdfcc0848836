# @package _global_
# GLUE: does the sentence answer the question?
defaults:
  - family/classification

task:
  name: qnli
  labels: [entailment, not_entailment]
  aliases: {entailment: ["0"], not_entailment: ["1"]}
  metrics: [accuracy]
  pairs: true
  columns: {text: [question], text_pair: [sentence], label: [label]}
  query_length: 32
  submission: {test: QNLI.tsv}
  source:
    name: qnli
    folders: [glue/QNLI, glue_data/QNLI, QNLI]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: qnli/train, dev: qnli/validation, test: qnli/test}
