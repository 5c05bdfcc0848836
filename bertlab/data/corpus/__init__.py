"""Pretraining data: raw text to HDF5 shards (`prepare`), and shards to masked rows (`dataset`)."""
