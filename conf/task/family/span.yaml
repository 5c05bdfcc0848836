# @package _global_
lr: ${oc.select:model.default_lr,3e-5}
epochs: 2
task:
  _target_: bertlab.tasks.Span
  max_length: 384
  query_length: 64      # tokens of the question
  doc_stride: 128       # from one window's start to the next
  n_best: 20
  max_answer_length: 30
  unanswerable: null    # whether "no answer" is an answer; null: as the data has it
  null_threshold: 0.0   # by how much "no answer" must outscore the best span
