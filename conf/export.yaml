defaults: [common/input, _self_]
checkpoint: null # a model with a task head: a run, a model folder, a Hub id or a foreign checkpoint
out: null        # the folder to write; it must be new or empty
int8: false      # quantise the linear layers for CPUs, calibrated on real texts and checked on others
keep: 0.99       # with int8: the least share of the float score or, without labels, the least agreement
data:
  train: null    # with int8: texts like the real ones, to calibrate on; default: the run's own
  dev: null      # with int8: the texts to check on; default: the run's own, or half of data.train
  label: null    # the column of the label; default: as in training, else a usual name
  corpus: null   # for ranking: the passages, among which BM25 finds each query's candidates
  limit: null    # use only the first N examples of each split
