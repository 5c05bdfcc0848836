name: polynomial
warmup: 0.1 # a share of all updates, or a number of them
power: 0.5
