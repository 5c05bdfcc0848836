"""The packed encoder, its plain fallback and decomposition."""
