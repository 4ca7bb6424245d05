"""The stress test of context policies, live and offline."""
