# @package _global_
# GLUE: is the pronoun resolved correctly?
defaults:
  - family/classification

epochs: 5
task:
  name: wnli
  labels: ["0", "1"]
  aliases: {"0": [not_entailment], "1": [entailment]}
  metrics: [accuracy]
  pairs: true
  columns: {text: [sentence1], text_pair: [sentence2], label: [label]}
  cached: first
  query_length: 32
  submission: {test: WNLI.tsv}
  source:
    name: wnli
    folders: [glue/WNLI, glue_data/WNLI, WNLI]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    hub: nyu-mll/glue
    hub_splits: {train: wnli/train, dev: wnli/validation, test: wnli/test}
