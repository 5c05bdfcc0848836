defaults:
  - train
  - _self_
  - override task: mlm

probes: null # [tasks] on which each snapshot is fine-tuned briefly and scored, such as [sst2,mrpc]
probing: {}  # keys of `train` for those fine-tunings, such as probing.lr=1e-4; default: 300 updates
