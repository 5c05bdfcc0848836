defaults:
  - common/input
  - _self_
  - model: auto
  - task: classify

data:
  train: null        # the labelled rows to check: a file, folder, glob, [list] or Hub data set
  label: null        # the column of the label; default: found by its usual name
  group: null        # a column, such as the customer, whose rows do not check each other
  skip_broken: false # skip and count broken rows instead of stopping
batch_size: 32       # texts at a time
accelerator: auto    # auto, cpu, cuda or mps
out: null            # the folder for suspects.csv; default: a new one under outputs/
overwrite: false     # replace a suspects.csv that is already there
