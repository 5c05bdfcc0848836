"""`bertlab compress`: the fastest model that keeps a share of the original's score."""
