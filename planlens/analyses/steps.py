"""The steps that the analyses of a plan's effect compare."""

from collections.abc import Mapping
from typing import Any

from planlens.analyses.resuming import key_of
from planlens.errors import PlanlensError
from planlens.prompts.step import StepPrompt
from planlens.prompts.table import StepPrompts

Step = Mapping[str, StepPrompt]  # by condition, the original first


def changed_steps(prompts: StepPrompts, max_offset: int | None) -> dict[str, list[Step]]:
    """For each episode, its steps from +1 to `max_offset` that every condition changes."""
    if max_offset is not None and max_offset < 1:
        raise PlanlensError("max_offset must be at least 1, or None for every step")
    conditions = prompts.provenance["conditions"]
    found: dict[str, list[Step]] = {}
    for step in prompts.by_step():
        labels = labels_of(step)
        is_changed = all(name in step and step[name].labels["changed"] for name in conditions)
        if is_changed and 1 <= labels["offset"] <= (max_offset or labels["offset"]):
            found.setdefault(labels["episode"], []).append(step)
    if not found:
        raise PlanlensError(f"no step after a plan is changed by all of {', '.join(conditions)}: see the warnings")
    return found


def labels_of(step: Step) -> dict[str, Any]:
    original, *_ = step.values()
    return {key: original.labels[key] for key in ("episode", "step", "offset", "task_id")}


def keys_of(steps: Mapping[str, list[Step]]) -> dict[str, str]:
    return {episode: key_of([p for step in some for p in step.values()]) for episode, some in steps.items()}
