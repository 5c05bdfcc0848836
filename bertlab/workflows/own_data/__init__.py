"""A good model from the user's own labelled rows, however few: its start, its folds and its baselines."""
