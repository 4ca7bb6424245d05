"""Studies of the companion: scanning logs, training its probe, and comparing companions live."""
