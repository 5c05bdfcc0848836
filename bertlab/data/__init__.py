"""Files to examples, features and batches. Knows no model."""
