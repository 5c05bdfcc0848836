"""Recordings and their transcripts, to batches of log-mel frames."""
