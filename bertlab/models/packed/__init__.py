"""The encoder on packed tokens."""
