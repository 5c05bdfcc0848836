# @package _global_
# Yes or no, from a passage. Reads both Google's layout and SuperGLUE's.
defaults:
  - family/classification

lr: ${oc.select:model.default_lr,5e-5}
task:
  name: boolq
  labels: ["false", "true"]
  aliases: {"false": ["no"], "true": ["yes"]}
  metrics: [accuracy]
  pairs: true
  columns: {text: [question], text_pair: [passage], label: [label, answer]}
  max_length: 320
  query_length: 24
  source:
    name: boolq
    folders: [boolq, superglue/BoolQ, super_glue/BoolQ]
    files: {train: [train.jsonl], dev: [dev.jsonl, val.jsonl], test: [test.jsonl]}
    hub: google/boolq
    hub_splits: {train: default/train, dev: default/validation}
