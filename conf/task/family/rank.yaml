# @package _global_
lr: ${oc.select:model.default_lr,5e-5}
batch_size: 4        # lists, each of 1 + task.negatives pairs
task:
  _target_: bertlab.tasks.Rank
  metric: ndcg_at_10 # selects the best weights; also map or mrr
  loss: listwise     # a softmax over each list, or pointwise for a yes or no on each pair
  candidates: 100    # passages for each query, from BM25 or from data.run
  negatives: 7       # irrelevant passages in each training list, drawn anew for each epoch
  max_length: 512    # tokens per input without data.max_length; more if your own texts need it
  query_length: 64   # with separated layers: the tokens that the query may have
