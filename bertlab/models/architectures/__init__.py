"""One module for each architecture that runs on packed tokens."""
