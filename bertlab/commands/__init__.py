"""One module per command: config in, result out."""
