"""The context audit: which parts of a context later steps need."""
