"""Foreign checkpoints to transformers folders.

`sources` finds a checkpoint and reads its tensors, and `sidecars` the config and vocabulary beside it. Each
kind of model has a module that fits the two together, `verify` checks the result, and `conversion` writes it.
"""
