"""Edits of a model's states, as plain data."""
