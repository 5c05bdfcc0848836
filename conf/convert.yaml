input: null # a Paddle params/ folder or .pdparams file, an NVIDIA BERT checkpoint, or a run's .ckpt
out: null   # the transformers folder to write; it must be new or empty
model:
  config: null              # a JSON file, folder or Hub id; default: the config beside the weights
  tokenizer: null           # a vocab.txt, folder or Hub id; default: the vocab.txt beside the weights
  num_attention_heads: null # the one size that the tensors' shapes do not show
ignore: []  # tensors to leave out, as shell patterns; otherwise an unknown one is an error
