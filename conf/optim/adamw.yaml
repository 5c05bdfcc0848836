name: adamw
betas: [0.9, 0.999]
eps: 1.0e-6
weight_decay: 0.01 # none on biases and norms
clip_norm: 1.0     # of all gradients together; null or 0 for none
layer_decay: null  # multiplies the rate once for each layer below the head
loss_scale:        # under precision=16
  initial: 65536
  growth: 2.0      # after `growth_interval` updates without an overflow
  growth_interval: 2000
  backoff: 0.5     # after each overflow
  max_overflows: 25 # in a row, before the run stops
