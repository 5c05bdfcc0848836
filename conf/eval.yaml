defaults:
  - run
  - _self_
  - model: null
  - schedule: null # These three and callbacks are here for experiments that also serve training.
  - optim: null
  - distill: null
  - logger: wandb
  - task: null
  - callbacks: null
  - experiment: null
  - debug: null

checkpoint: null        # a run, export, model folder, Hub id or foreign checkpoint; a run brings task and data
checkpoint_labels: null # the task's names for the checkpoint's outputs, in order, where its own differ
split: dev              # what to score: dev, test, train or holdout
batch_size: 32          # examples at a time, over all processes
precision: 32           # 32, auto (the fastest on this hardware), tf32, 16 or bf16
micro_batch_size: null  # examples per forward pass, in place of batch_size
task: null
