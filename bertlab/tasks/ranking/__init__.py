"""Rerankers and embedding models."""
