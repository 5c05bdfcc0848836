"""Foreign checkpoints to transformers folders."""
