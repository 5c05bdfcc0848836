name: adamw
betas: [0.9, 0.999]
eps: 1.0e-6
weight_decay: 0.01 # none on biases and norms
clip_norm: 1.0     # of all gradients together; null or 0 for none
layer_decay: null  # multiplies the rate once for each layer below the head
