defaults:
  - train
  - override task: mlm
