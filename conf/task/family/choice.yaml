# @package _global_
lr: ${oc.select:model.default_lr,5e-5}
task:
  _target_: bertlab.tasks.Choice
  max_length: 512   # tokens per input without data.max_length; more if your own texts need it
  query_length: 128 # with separated layers: the tokens of a question and option
