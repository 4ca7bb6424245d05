"""The back ends that hold the weights in this process."""
