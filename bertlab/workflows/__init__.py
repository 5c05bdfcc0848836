"""Whole runs, from settings to a finished run folder."""
