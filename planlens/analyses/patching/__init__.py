"""Activation patching: sweeps over layers and heads, positions or spans."""
