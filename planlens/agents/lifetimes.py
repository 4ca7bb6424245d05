"""A context policy that is plain data: for each kind of part, how many steps it stays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planlens.episodes.decode import read_text
from planlens.episodes.episode import Episode, Message
from planlens.episodes.parts import TOOLS, parts_of, without
from planlens.errors import PlanlensError
from planlens.files import PathLike, to_json, write_atomically
from planlens.storage.arrays import FORMAT_VERSION, check_format

if TYPE_CHECKING:  # a saved policy opens without torch
    from planlens.agents.context import PolicyContext


@dataclass(frozen=True, repr=False)
class LifetimePolicy:
    """Drops each part once that many steps have seen it. None pins a kind, and so does leaving it out.

    The kinds are `system`, `tools`, `task`, `plan`, `guard`, `thought`, `action` and `observation`, or else `tags`.
    The latest message always stays. `Audit.policy` derives one, and `stress` takes it, or its file, as any policy.
    """

    lifetimes: Mapping[str, int | None]
    tags: Sequence[str] = ()

    def __post_init__(self) -> None:
        kinds = self.tags or ("system", TOOLS, "task", "plan", "guard", "thought", "action", "observation")
        for kind, steps in self.lifetimes.items():
            if kind not in kinds or not (steps is None or (isinstance(steps, int) and steps >= 0)):
                raise PlanlensError(
                    f"cannot keep {kind!r} for {steps!r}: give a number of steps or None for {', '.join(kinds)}"
                )

    def __repr__(self) -> str:
        words = {None: "pinned", 0: "dropped", 1: "for 1 step"}
        said = [f"{kind} {words.get(steps, f'for {steps} steps')}" for kind, steps in self.lifetimes.items()]
        return f"LifetimePolicy({', '.join(said)})"

    def __call__(self, history: list[Message], context: "PolicyContext") -> list[Message]:
        kept, context.tools = self.apply(history, context.tools)
        return kept

    def apply(self, messages: Sequence[Any], tools: Sequence[Any] = ()) -> tuple[list[Message], Sequence[Any]]:
        """The messages and the tool definitions to show at the next step."""
        episode = Episode("history", tuple(messages), tools=tuple(tools))
        step, old = len(episode.steps), []
        for part in parts_of(episode, self.tags):
            lifetime = self.lifetimes.get(part.kind)
            if lifetime is not None and step - part.step >= lifetime and part.index < len(messages) - 1:
                old.append(part)
        kept = [message for message in without(episode, old) if message is not None]
        return kept, () if any(part.index < 0 for part in old) else tools

    def save(self, path: PathLike) -> None:
        """Write a JSON file."""
        write_atomically(path, self._packed())

    def _packed(self) -> bytes:
        fields = {"lifetimes": dict(self.lifetimes), "tags": list(self.tags)}
        return (to_json({"kind": "policy", "format_version": FORMAT_VERSION} | fields, indent=1) + "\n").encode()


def load_policy(path: Path) -> LifetimePolicy:
    text = read_text(path)
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise PlanlensError(f"{path} is not valid JSON ({error}): mend it, or derive the policy again") from None
    check_format(fields, "policy", path)
    if not isinstance(fields.get("lifetimes"), dict):
        raise PlanlensError(f'{path} needs "lifetimes", with a number of steps or null for each kind of part')
    return LifetimePolicy(fields["lifetimes"], tuple(fields.get("tags") or ()))
