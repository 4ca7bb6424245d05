"""Answering many episodes' calls to a model in batches."""
