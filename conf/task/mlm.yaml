# @package _global_
# Masked language modelling on the shards of `bertlab prepare`, the older tools' shards or ERNIE's file lists.
lr: ${oc.select:model.default_lr,1e-4}
epochs: 1
batch_size: 256
micro_batch_size: 32
data:
  mix: null              # for eval and benchmark too
model:
  pretrained: null
task:
  _target_: bertlab.tasks.MaskedLM
  name: mlm
  masking: token         # stored, or fresh masks in each epoch by token, word or span
  mask_rate: 0.15        # the share of tokens that fresh masks cover
  next_sentence: null    # train next-sentence prediction; null: where the shards have its labels and the model its head
  negatives: false       # make half of the pairs random, for data that has true pairs only
  ngrams: true           # false passes over the n-grams that shards were prepared with
  validation_rows: 20000 # training scores only the first rows of dev; null for all
