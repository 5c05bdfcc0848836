# @package model
pretrained: ${model.base} # a Hub id, model folder, run or foreign checkpoint; null for random weights
config: null              # where the architecture comes from, if not from `pretrained`
tokenizer: null           # where the tokenizer comes from, if not from `pretrained`
num_hidden_layers: null   # fewer than `pretrained` has keeps its lowest layers
hidden_size: null
num_attention_heads: null
intermediate_size: null
dropout: null             # replaces every dropout rate of the model
packed: true              # false runs transformers' own padded forward
pre_ln: false             # from random weights: normalise before each sub-layer instead of after it
ngrams: null              # a list of n-grams, one a line, for a T-DNA n-gram encoder
ngram_layers: 1           # of that encoder
