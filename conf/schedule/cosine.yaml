name: cosine
warmup: 0.1 # a share of all updates, or a number of them
