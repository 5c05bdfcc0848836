"""Configs from a command line or from a stored run. Hydra stops here."""
