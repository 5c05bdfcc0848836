"""The run folder: atomic writing and reading."""
