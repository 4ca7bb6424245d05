"""What carries a signal, and what it does: heads, steering and carry-over."""
