# What -m adds to a command. The jobs' own configs are composed apart from this one.
defaults:
  - _self_
  - search: null
  - override hydra/sweeper: bertlab
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

search:
  space: {}        # key: interval(...), range(...) or choice(...), as on the command line
  start: {}        # key: its value in the first trial
  trials: 20       # of the whole study, over all workers and repeats
  random_trials: 5 # trials before the sampler and the pruner use the results
  prune: true      # stop a trial whose best score so far is below the median at that validation
  seed: 0          # of the sampler
  workers: 1       # trials at a time, through hydra/launcher
  storage: ${oc.env:BERTLAB_STORAGE,null} # a Redis or SQL URL; default: a file in the sweep's folder
  name: null       # the study's name in the storage; default: made from the settings
  grace: 120       # seconds of silence after which another machine's worker counts as dead

number: null # which task the launcher is running

hydra:
  output_subdir: null
  sweep:
    subdir: .
