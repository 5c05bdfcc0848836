name: noam # falls with the inverse square root of the step
warmup: 0.1 # a share of all updates, or a number of them
