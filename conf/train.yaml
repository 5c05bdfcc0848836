defaults:
  - run
  - _self_
  - model: bert_base
  - schedule: linear
  - optim: adamw
  - distill: none
  - logger: wandb
  - task: mentions
  - callbacks: null
  - experiment: null
  - debug: null

lr: ${oc.select:model.default_lr,2e-5} # the peak learning rate; tasks and small models bring their own
epochs: 3              # passes over the training data; may be a fraction, or auto to follow the data's size
fit_head: false        # fit the head on the frozen encoder first, score two baselines, and learn when to abstain
max_steps: null        # optimizer updates; replaces `epochs`, and the schedule spans them
time_budget: null      # such as 90m or 24h; replaces `epochs`, and the schedule ends on time
batch_size: 32         # examples per update, over all processes
batch_tokens: null     # real tokens per update, in place of a number of examples; batch_size then only limits a pass
micro_batch_size: null # examples per forward pass: a number, auto, or null for a process's whole share
precision: auto        # of the updates: auto (the fastest on this hardware), 32, tf32, 16 or bf16; scores are exact
seed: 42               # the seed of new weights, data order, masks and dropout
select: auto           # which weights become model/: best, last, or auto (the best, but the last if only a fold or made-up queries could choose)
validate_every: null   # validate after this many updates, or this share of an epoch; default: each epoch
patience: null         # stop after this many validations without a better score
log_every: 10          # log the training loss after this many updates
strategy: ddp          # ddp, or fsdp to shard the weights and the optimizer
gradient_checkpointing: false # recompute activations in the backward pass, to save memory
compile: false         # run the layers through torch.compile
flash_attention: null  # the variable-length kernel; default: on a GPU in 16 bits, if it passes a check
cuda_graphs: null      # replay each pass as a CUDA graph; default: with flash attention, in a long enough run
freeze_layers: null    # freeze the embeddings and this many lower layers
lora:
  rank: null           # train only adapters of this rank and the head, by default at ten times the lr
  alpha: null          # an adapter counts alpha / rank times; default: 16
  targets: null        # [ends of names], such as [query,value]; default: every linear layer of the encoder
checkpoints:
  every: null          # save a checkpoint after this many updates; default: at each validation
  minutes: 15          # also save a checkpoint after this many minutes
  snapshot_every: null # keep the model of every Nth update under snapshots/
  keep_every: null     # keep the checkpoint of every Nth update of a stable rate, for a decay to branch off
resume: null           # a run folder to continue; auto starts or continues the run in `out`
trainer: {}            # further arguments of Lightning's Trainer, such as trainer.profiler=simple
callbacks: {}          # Lightning's or your own: callbacks.NAME._target_=CLASS, callbacks.NAME.ARGUMENT=VALUE
