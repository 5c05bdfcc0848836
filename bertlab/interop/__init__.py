"""Foreign checkpoints in, ONNX out."""
