"""What the agent's loop knows of a companion."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from planlens.agents.calls import Listen, Server


@dataclass(frozen=True)
class Check:
    """One look at one step. `status` is None where the monitor skipped the step.

    `response` says what to do: None, `"whisper"` (put `guidance` in the next prompt only), `"guide"` (keep it in the
    history), `"redo"` (keep it, and take this step again), `"stop"`, or `"dismissed"` by a person.
    """

    step: int
    status: str | None = None
    score: float = math.nan
    reason: str = ""
    alarm: bool = False
    response: str | None = None
    guidance: str | None = None
    fault: str | None = None
    tokens: float = 0
    seconds: float = 0.0


@runtime_checkable
class Watcher(Protocol):
    """A `Companion`."""

    def watch(self, task: str = "", *, task_type: str | None = None, model: Any = None, seed: int = 0) -> Any: ...

    def _listening(self, server: Server) -> Listen | None: ...
