# @package _global_
# Phase 2 of NVIDIA's BERT large with LAMB. Prepare shards with max_length=512 next_sentence=true.
defaults:
  - override /model: bert_large
  - override /optim: lamb
  - override /schedule: polynomial
  - override /task: mlm

lr: 4.0e-3
max_steps: 1563
batch_size: 32768
micro_batch_size: auto
precision: 16
validate_every: 200
select: last
data:
  max_length: 512
schedule:
  from_start: true
  warmup: 0.128
  power: 0.5
task:
  masking: stored
  next_sentence: true
model:
  pretrained: ${oc.select:phase_1,'???'} # give the run of phase 1; a bare ??? would not replace null
