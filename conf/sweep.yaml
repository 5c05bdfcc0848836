# What -m adds to a command. The jobs' own configs are composed apart from this one.
defaults:
  - _self_
  - search: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

search:
  space: {}        # the ranges to search, as KEY: interval(...), range(...) or choice(...)
  start: {}        # the values of the first trial, as KEY: VALUE
  trials: 20       # the number of trials in the whole study, over all workers and repeats
  random_trials: 5 # trials before the sampler and the pruner use the results
  prune: true      # stop a trial whose best score so far is below the median at that validation
  seed: 0          # the seed of the sampler
  workers: 1       # trials at a time, through hydra/launcher
  storage: ${oc.env:BERTLAB_STORAGE,null} # a Redis or SQL URL; default: a file in the sweep's folder
  name: null       # the study's name in the storage; default: made from the settings
  grace: 120       # seconds of silence after which another machine's worker counts as dead

# Which task the launcher is running.
number: null

hydra:
  output_subdir: null
  sweep:
    subdir: .
