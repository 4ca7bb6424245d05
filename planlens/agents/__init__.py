"""Live agents: the loop, context policies, and the servers that answer many episodes' calls in batches."""
