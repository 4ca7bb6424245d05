"""An agent's settings, its prompts, and the reading of its replies."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from planlens.companion.watch import Companion
from planlens.environments.base import Environment
from planlens.episodes.plans import GUARD_REQUEST
from planlens.errors import PlanlensError
from planlens.hashing import digest
from planlens.storage.identity import describe_code

MODES = ("free", "choice", "expert")
FORMAT = "Reply with two lines:\nThought: your reasoning, in a sentence or two\nAction: one command"
REMINDER = 'Your reply had no command. End it with a line that starts with "Action:".'
PATIENCE = 3  # unreadable replies in a row that end an episode

_LABEL = r"(?:^[ \t>*#]*+|(?<=[.!?] ))action(?: \d+)?\**:\**+\s*+"
ACTION_WRITTEN = re.compile(_LABEL + r"\S[^\n]*(?=\n)", re.IGNORECASE | re.MULTILINE)
_ACTION = re.compile(_LABEL + r"(\S[^\n]*)", re.IGNORECASE | re.MULTILINE)
_DRESSED = re.compile(r"""(?P<mark>\*\*|[`"'])(?P<inner>(?:(?!(?P=mark)).)+)(?P=mark)\.?|(?P<sentence>.*[\w\]])\.""")


@dataclass(frozen=True)
class Agent:
    """A ReAct agent. Where a function takes an agent, a model alone stands for one with these defaults.

    Args:
        model: Anything that `load_model` takes, or an `Endpoint`. An expert needs none.
        mode: `"free"` writes a thought and an action. `"choice"` decodes among the admissible commands.
            `"expert"` plays the environment's solution. By default the environment's own `mode`.
        guard_after: Steps before the guard asks for the plan, by default the environment's.
            With None there is no guard, and the first thought is the plan.
        guard: The guard's request.
        max_steps: The step limit.
        temperature: 0 is greedy.
        max_new_tokens: The longest reply at a step.
        plan_tokens: The longest plan.
        show_choices: List the admissible commands after each observation.
        system: A system prompt in place of the environment's instructions and our line on the format.
        companion: A `Companion` that looks at each reply before its action is carried out.
    """

    model: Any = None
    _: KW_ONLY
    mode: str | None = None
    guard_after: int | str | None = "default"
    guard: str = GUARD_REQUEST
    max_steps: int = 20
    temperature: float = 0.0
    max_new_tokens: int = 96
    plan_tokens: int = 192
    show_choices: bool = False
    system: str | None = None
    companion: Companion | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.companion, Companion | None):
            raise PlanlensError("the companion must be a Companion: wrap a monitor as Companion(monitor)")
        if self.mode not in (None, *MODES):
            raise PlanlensError(f"unknown mode {self.mode!r}: use {', '.join(MODES)}")
        if self.model is None and self.mode != "expert":
            raise PlanlensError('an agent needs a model, unless its mode is "expert"')
        if min(self.max_steps, self.max_new_tokens, self.plan_tokens) < 1 or not self.temperature >= 0:
            raise PlanlensError(
                "max_steps, max_new_tokens and plan_tokens must be at least 1, and temperature at least 0"
            )
        if self.guard_after not in (None, "default", *range(self.max_steps)):
            raise PlanlensError(f"guard_after must be None or from 0 to {self.max_steps - 1}, not {self.guard_after!r}")


def settings(agent: Agent) -> dict[str, Any]:
    plain = {field.name: getattr(agent, field.name) for field in fields(agent) if field.name != "model"}
    return plain | {"companion": agent.companion and digest(describe_code(agent.companion))}


def system_prompt(agent: Agent, task: Environment, mode: str) -> str:
    if agent.system is not None:
        return agent.system
    return "\n\n".join(filter(None, [task.instructions, FORMAT * (mode == "free")]))


def find_action(reply: str, choices: Sequence[str], finished: bool) -> tuple[int, int] | None:
    """Where a reply's action lies: after its first `Action:`, or all of it if it is an admissible command.

    An action that the length limit may have cut short is none.
    """
    start = reply.rfind("</think>") + len("</think>") if "</think>" in reply else 0
    if "<think>" in reply[start:]:
        return None
    if match := _ACTION.search(reply[start:]):
        text, first = match[1].rstrip(), start + match.start(1)
        dressed = None if text.lower() in map(str.lower, choices) else _DRESSED.fullmatch(text)  # quotes, a full stop
        begin, end = dressed.span("inner" if dressed["inner"] else "sentence") if dressed else (0, len(text))
        return (first + begin, first + end) if finished or "\n" in reply[start + match.end() :] else None
    bare = reply[start:].strip(" \n.")
    if finished and bare and bare.lower() in (choice.lower() for choice in choices):
        return reply.index(bare, start), reply.index(bare, start) + len(bare)
    return None
