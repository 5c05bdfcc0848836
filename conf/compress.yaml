defaults:
  - run
  - _self_
  - model: minilm # The smaller pretrained encoder to try. model.pretrained=null tries none.
  - schedule: null # These two are here for tasks that bring their own.
  - optim: null
  - logger: wandb
  - task: null

checkpoint: null  # the model to compress: a run, model folder, Hub id or foreign checkpoint; a run brings task and data
keep: 0.98        # the least share of its score to keep or, without labels, the least agreement with it
time_budget: 30m  # for the whole search, such as 45s, 90m or 8h
cache: null       # whether passages will be cached, so that separated layers are tried; default: for ranking and questions
distill:
  unlabelled: null # a file, folder, glob or [list] of further inputs for the students to learn from
batch_size: 32    # the most examples in a student's update
precision: auto   # of the students' updates: auto (the fastest on this hardware), 32, tf32, 16 or bf16
seed: 42          # of the first student; each further one takes the next
resume: null      # an interrupted compression's folder; the same command with the same out= goes on too
task: null
