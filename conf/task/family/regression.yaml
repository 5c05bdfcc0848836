# @package task
_target_: bertlab.tasks.Regression
metrics: [pearson, spearman] # the first selects the best weights; also loss
sigmoid: null                # true: the score is the sigmoid of the model's output, as some cross-encoders have it
coverage: null               # with fit_head: the share of real texts that must count as familiar; default: 0.91
max_length: 128              # tokens per input without data.max_length; more if your own texts need it
cached: second               # with separated layers: the text that is encoded once
query_length: 64             # with separated layers: the tokens that the other text may have
