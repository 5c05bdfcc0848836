# @package task
_target_: bertlab.tasks.Classification
labels: null        # the labels, in the order of the model's outputs; null: those of the train split
metrics: [macro_f1, accuracy] # the first selects the best weights; also f1 (of the last label) and matthews
class_weights: null # balanced, or {CLASS: WEIGHT} where any other class weighs 1
windows: null       # true: classify a long text from all its windows, instead of its start
min_precision: null # abstain below the confidence that gives this precision on held-out rows
coverage: null      # with fit_head: the share of real texts that must count as familiar; default: 0.91
max_length: 128     # tokens per input without data.max_length; more if your own texts need it
cached: second      # with separated layers: the text that is encoded once
query_length: 64    # with separated layers: the tokens that the other text may have
