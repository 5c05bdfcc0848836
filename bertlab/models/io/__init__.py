"""Loading, initialising and saving models."""
