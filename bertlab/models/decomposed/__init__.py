"""Separated layers, and the join above them."""
