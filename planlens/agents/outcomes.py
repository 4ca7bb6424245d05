"""How a live episode can end."""

ERRORS = ("environment_error", "model_error")  # these say nothing of the agent or the policy
OUTCOMES = ("success", "failure", "step_limit", "stopped", "unreadable", "context_full", *ERRORS)
