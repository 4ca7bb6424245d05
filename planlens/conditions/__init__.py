"""Conditions: functions that change an episode and keep its steps."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from planlens.conditions import controls, reasoning
from planlens.conditions.context import Context
from planlens.episodes.episode import Episode
from planlens.errors import PlanlensError

Condition = Callable[[Episode, Context], Episode]
_Given = str | Callable[..., Episode]
Conditions = _Given | Iterable[_Given] | Mapping[str, _Given]

ORIGINAL = "original"  # what the unchanged episode is called wherever a condition can be named
DEFAULT_CONDITIONS = ("strip", "filler", "shuffle", "swap")
BUILT_IN: dict[str, Condition] = {
    "strip": controls.strip,
    "filler": controls.filler,
    "shuffle": controls.shuffle,
    "swap": controls.swap,
    "random": controls.random_tokens,
    "strict_strip": reasoning.strict_strip,
    "no_reasoning": reasoning.no_reasoning,
    "redact": reasoning.redact,
    "no_restatement": reasoning.no_restatement,
}
# For a condition that removes more than the plan, the one that removes the same and keeps the plan.
CONTROL_OF = {"strict_strip": "no_reasoning", "redact": "no_restatement"}


def resolve_conditions(conditions: Any) -> dict[str, Condition]:
    """Named conditions from names, functions, or a mapping of names to either."""
    if isinstance(conditions, str):
        conditions = [name.strip() for name in conditions.split(",") if name.strip()]
    elif callable(conditions):
        conditions = [conditions]
    if not isinstance(conditions, Iterable):
        raise PlanlensError(f"conditions must be a list of names and functions, not {conditions!r}")
    resolved: dict[str, Condition] = {}
    for item in conditions:
        condition = conditions[item] if isinstance(conditions, Mapping) else item
        name = item if isinstance(item, str) else getattr(item, "__name__", "")
        if not callable(condition) and str(condition) not in BUILT_IN:
            raise PlanlensError(f"unknown condition {condition!r}: use {', '.join(BUILT_IN)}, or a function")
        if name in ("", "<lambda>"):
            raise PlanlensError('name this condition by passing a dictionary: conditions={"name": function}')
        if name in resolved:
            raise PlanlensError(f"the condition {name!r} is given twice: give it once")
        if name == ORIGINAL or (name in BUILT_IN and condition != name):
            raise PlanlensError(f"{name!r} already has a meaning in reports: give your condition another name")
        resolved[name] = _with_context(condition) if callable(condition) else BUILT_IN[condition]
    return resolved


def _with_context(function: Callable[..., Episode]) -> Condition:
    """A user's function takes the episode, and the context too if it has a second required argument."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return function
    return lambda episode, context: function(episode)
