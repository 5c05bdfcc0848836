defaults:
  - _self_ # First, so that an experiment can set these keys.
  - train
  - override task: mlm

data:
  mix: null  # {SHARDS: WEIGHT, ...}: several corpora, each with its share of the rows
probes: null # [tasks] on which each snapshot is fine-tuned briefly and scored, such as [sst2,mrpc]
probing: {}  # keys of `train` for those fine-tunings, such as probing.lr=1e-4; default: 300 updates
