"""The Python API for trained models."""
