"""Grids and Bayesian searches through Hydra's multirun. Jobs are processes; this one never loads PyTorch."""
