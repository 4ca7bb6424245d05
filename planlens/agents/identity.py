"""Telling whether a user's policy or monitor is the one that a stopped run used."""

import functools
import inspect
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from planlens.activations.cache import Activations
from planlens.hashing import digest
from planlens.probes.probe import Probe


def describe_code(thing: Any, depth: int = 0) -> Any:
    """What can be known of a user's function or object: its source, and the plain values that it holds."""
    if isinstance(thing, str | int | float | slice | None):
        return thing
    if isinstance(thing, np.ndarray):
        return digest(thing.tolist())
    if depth > 6:
        return None
    if isinstance(thing, dict | list | tuple):
        return [describe_code(item, depth + 1) for item in (thing.items() if isinstance(thing, dict) else thing)]
    if isinstance(thing, functools.partial):
        return describe_code([thing.func, thing.args, thing.keywords], depth)
    if inspect.isfunction(thing) and not is_ours(thing):
        held = [thing.__defaults__, [cell.cell_contents for cell in thing.__closure__ or ()]]
        return [_text_of(thing) or repr(thing.__code__.co_code), describe_code(held, depth + 1)]
    if isinstance(thing, Probe):
        return digest(thing.weights.tobytes(), thing.bias, thing.layer)
    if is_dataclass(thing) or isinstance(thing, Activations) or (depth == 0 and hasattr(thing, "__dict__")):
        return [None if is_ours(thing) else _text_of(type(thing)), describe_code(vars(thing), depth + 1)]
    return str(getattr(thing, "__name__", None) or getattr(thing, "name", type(thing).__name__))


def is_ours(thing: Any) -> bool:
    """Our own source may change between releases, and a run must still resume."""
    return str(getattr(thing, "__module__", "")).startswith("planlens.")


def _text_of(thing: Any) -> str | None:
    try:
        return inspect.getsource(thing)
    except (OSError, TypeError):
        return None
