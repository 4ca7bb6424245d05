"""The back end on NDIF."""
