defaults:
  - train
  - _self_

mode: train          # train or eval
steps: 20            # the updates, or the batches of an evaluation, to time
warmup_steps: 3      # steps before those, which are left out
synthetic: false     # random inputs of the full length in place of real data
scored_examples: 128 # of train and of dev, for the scores at the end
profile: null        # torch writes trace.json, and python writes cProfile's profile.txt
