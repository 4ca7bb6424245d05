"""Whether a logged run succeeded, as its own fields say."""

from planlens.episodes.episode import Episode

_FIELDS = ("success", "outcome", "result", "reward", "final_label", "resolved")
_WORDS = dict.fromkeys(("true", "1", "1.0", "success", "correct", "resolved"), True)
_WORDS |= dict.fromkeys(("false", "0", "0.0", "-1", "failure", "incorrect", "halted", "step_limit"), False)
NAMED = f"one of the fields {', '.join(_FIELDS)}"


def succeeded(episode: Episode) -> bool | None:
    """None where no field says so, or where an error of the model or the environment ended the run."""
    if str(episode.meta.get("outcome")).endswith("_error"):
        return None
    said = (_WORDS.get(str(episode.meta[name]).lower()) for name in _FIELDS if name in episode.meta)
    return next((value for value in said if value is not None), None)
