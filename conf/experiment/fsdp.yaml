# @package _global_
# For a model that does not fit one device: shard it over all of this machine's GPUs.
strategy: fsdp
devices: auto
gradient_checkpointing: true
