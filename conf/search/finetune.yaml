# The rates reach from what suits a large model to what suits a tiny one.
space:
  lr: tag(log, interval(1e-5, 5e-4))
  epochs: range(2, 6)
  batch_size: choice(16, 32, 64)
