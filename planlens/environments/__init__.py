"""Tasks that an agent can play."""
