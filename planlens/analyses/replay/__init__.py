"""Replay pairing: every step with its plan and under each condition."""
