"""Each analysis is a short composition of the public primitives."""
