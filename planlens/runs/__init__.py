"""Replay pairing: preparing episodes, running them, and the result."""
