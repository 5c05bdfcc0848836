"""The config keys: their types, what each is for, and how values are checked."""
