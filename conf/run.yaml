defaults:
  - common/input
  - _self_

data:
  dir: null          # a named task's folder; default: under $BERTLAB_DATA or ./data, else the Hub
  train: null        # the training data: a file, folder, glob, [list] or Hub data set
  dev: null          # the validation data; default: a share of train is held out
  test: null         # the test data, which eval scores with split=test
  corpus: null       # for ranking: the passages, or a folder of documents, among which BM25 finds each query's candidates
  queries: null      # for ranking: the queries' texts, where the splits only have their ids
  retriever: null    # for ranking: an embedding model whose vectors are fused with BM25; also plain retriever=
  run: null          # for ranking: a first stage's TREC run, in place of BM25
  made_up: null      # for ranking with a teacher: queries to make up from the corpus; default: 2000 if there are no others
  label: null        # the column of the label; default: found by its usual name
  skip_broken: false # skip and count broken train and dev rows instead of stopping
  limit: null        # use only the first N examples of each split
  train_size: null   # a seeded subsample of train, as a count or a share
  dev_size: null     # score only this many examples of dev, drawn alike for every model
  dev_share: null    # the share of train that becomes dev when there is no dev file; default: 0.1
  holdout: null      # a share of train that selects the weights, so that dev is only scored once
  group: null        # a column, such as the customer, whose rows stay on one side of each held-out split
  folds: null        # for cross-validation: the number of folds that train is cut into
  fold: null         # for cross-validation: the fold that is dev, counted from 0
  out_of_fold: null  # with fit_head, up to 1,000 rows and no dev: score in this many folds, then train on all rows
  overlap: avoid     # allow: a held-out part may have texts that trained the model, and a fold may select its weights
  seed: 0            # the seed of held-out splits and subsamples; apart from `seed`, so that all runs share one dev set
  workers: 0         # processes that assemble batches
accelerator: auto    # auto, cpu, cuda or mps
devices: 1           # processes on each machine, or auto
nodes: 1             # the number of machines
progress_bar: true   # show a progress bar
out: null            # the run folder; default: a new one under outputs/
overwrite: false     # replace a run that is already in `out`
trust_code: false    # import the callbacks and other parts that a stored config names
