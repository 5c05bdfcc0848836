# @package task
_target_: bertlab.tasks.MultiLabel
labels: null     # the labels, in the order of the model's outputs; null: those of the train split
metrics: [macro_f1, micro_f1] # the first selects the best weights and the thresholds
threshold: null  # one probability for all labels; null: each label's is fitted on held-out rows
min_precision: null # abstain below the confidence that gives this precision on held-out rows
coverage: null # with fit_head: the share of real texts that must count as familiar; default: 0.91
max_length: 128  # tokens per input without data.max_length; more if your own texts need it
cached: second   # with separated layers: the text that is encoded once
query_length: 64 # with separated layers: the tokens that the other text may have
