# @package model
pretrained: ${model.base} # a Hub id, model folder or earlier run; null for random weights
config: null              # where the architecture comes from, if not from `pretrained`
tokenizer: null           # where the tokenizer comes from, if not from `pretrained`
num_hidden_layers: null   # fewer than `pretrained` has keeps its lowest layers
hidden_size: null
num_attention_heads: null
intermediate_size: null
dropout: null             # replaces every dropout rate of the model
packed: true              # false runs transformers' own padded forward
