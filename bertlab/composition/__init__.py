"""From command-line overrides and `conf/` to a plain config."""
