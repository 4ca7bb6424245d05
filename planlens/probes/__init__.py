"""Linear probes: fitting, honest evaluation, and transfer. Nothing here needs a model."""
