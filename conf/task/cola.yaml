# @package _global_
# GLUE: is the sentence grammatical?
defaults:
  - family/classification

task:
  name: cola
  labels: ["0", "1"]
  aliases: {"0": [unacceptable], "1": [acceptable]}
  metrics: [matthews, accuracy]
  pairs: false
  columns: {text: [sentence], label: [label]}
  submission: {test: CoLA.tsv}
  source:
    name: cola
    folders: [glue/CoLA, glue_data/CoLA, CoLA]
    files: {train: [train.tsv], dev: [dev.tsv], test: [test.tsv]}
    quoting: false
    header: [source, label, mark, sentence] # train and dev have no header line
    hub: nyu-mll/glue
    hub_splits: {train: cola/train, dev: cola/validation, test: cola/test}
