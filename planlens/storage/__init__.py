"""What is kept on disk: arrays, the identity of a run, and the output folder."""
