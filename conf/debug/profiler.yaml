# @package _global_
# Twenty updates on the run's own device, with the time of each part in run.log.
defaults:
  - common/plain
  - _self_

max_steps: 20
trainer:
  profiler: simple
