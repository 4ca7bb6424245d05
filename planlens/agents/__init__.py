"""Live agents: the loop, context policies and the stress test."""
