# @package _global_
# One epoch on the CPU in one process, which names the operation that first makes a NaN.
defaults:
  - common/plain
  - _self_

epochs: 1
accelerator: cpu
precision: 32
devices: 1
nodes: 1
compile: false
data:
  workers: 0
trainer:
  detect_anomaly: true
