# @package _global_
# How a trained model is run on new input.
batch_size: 32    # inputs in one forward pass
precision: 32     # 32, auto (the fastest on this hardware), tf32, 16 or bf16
accelerator: auto # auto, cpu, cuda or mps
