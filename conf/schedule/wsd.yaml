# Warm-up, stable, decay. Until the decay, the rate does not depend on the run's length, so the run can grow.
name: wsd
warmup: 100   # the warm-up, as a share of all updates or a number of them
decay: 0.1    # the decay at the end, as a share of all updates or a number of them
shape: linear # of the decay: linear, cosine or 1-sqrt
floor: 0      # the lowest learning rate
