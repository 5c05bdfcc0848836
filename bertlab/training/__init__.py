"""The training layer that every task family shares."""
