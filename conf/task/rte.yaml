# @package _global_
# GLUE: does the first text entail the second?
defaults:
  - family/classification

task:
  name: rte
  labels: [entailment, not_entailment]
  aliases: {entailment: ["0"], not_entailment: ["1"]}
  metrics: [accuracy]
  pairs: true
  columns: {text: [sentence1], text_pair: [sentence2], label: [label]}
  cached: first
  query_length: 32
  submission: {test: RTE.tsv}
  source:
    name: rte
    folders: [glue/RTE, glue_data/RTE, RTE]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: rte/train, dev: rte/validation, test: rte/test}
