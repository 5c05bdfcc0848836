# @package _global_
# A model that gives each text a vector, from your own pairs, triples or scored pairs: give data.train=FILE.
epochs: 1
task:
  _target_: bertlab.tasks.Embedding
  name: embedding
  pooling: null      # mean or first, of the bare encoder; default: the starting model's own chain, or else mean
  prompts: null      # put before the texts, as in {query:TEXT,document:TEXT}; default: the starting model's own
  scale: 20          # multiplies the cosines in the loss
  max_length: 256    # tokens per input without data.max_length; more if your own texts need it
  # These three are for queries with passages. Scored pairs select the weights by spearman.
  metric: ndcg_at_10 # selects the best weights; also map or mrr
  candidates: 20     # passages for each query, from BM25 or from data.run
  negatives: 1       # hard negatives for each query, beside the other queries' passages
