# The weights of the three losses, with DeFormer's range, start and budget.
trials: 53
random_trials: 3
space:
  distill.alpha: interval(0.1, 2.0)
  distill.beta: interval(0.1, 2.0)
  distill.gamma: interval(0.1, 2.0)
start:
  distill.alpha: 0.5
  distill.beta: 0.2
  distill.gamma: 0.3
