"""The LLM companion: a model reads the recent steps and gives a verdict."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from planlens.agents.server import server_of
from planlens.companion.verdict import ON_TRACK, STATUSES, UNKNOWN, MonitorContext, Verdict
from planlens.episodes.grammar import answer_of, is_thinking
from planlens.episodes.turns import Turn
from planlens.errors import PlanlensError

PROMPT = """An agent is working on this task: {task}

Its latest steps:
{steps}

Judge how it is doing. ON_TRACK means that it makes progress, LOOPING that it repeats itself, DRIFTING that it has \
left the task, and STUCK that it gets nowhere. Reply in three lines:
Status: one of those four words
Reason: one sentence
Guidance: one sentence of advice to the agent"""

_ASKED = STATUSES[:4]
_STATUS = re.compile(r"\b(ON[ _-]TRACK|LOOPING|DRIFTING|STUCK)\b", re.IGNORECASE)
_SHOWN = 400  # characters of one observation or reply


@dataclass(frozen=True)
class LLMMonitor:
    """Every few steps, a model judges the `recent` steps. The score is 1 for trouble and 0 for none.

    Args:
        model: By default the agent's own. Also anything that `load_model` takes, or an `Endpoint`.
        mode: `"free"` reads a status, a reason and guidance from a written reply. `"choice"` decodes the status
            alone among the four, for a model too small to keep to the format.
        prompt: Your own wording, with `{task}` and `{steps}` in it.
    """

    model: Any = None
    _: KW_ONLY
    every: int = 2
    recent: int = 4
    temperature: float = 0.3
    max_new_tokens: int = 80
    mode: str = "free"
    prompt: str = PROMPT

    def __post_init__(self) -> None:
        if min(self.every, self.recent) < 1 or self.mode not in ("free", "choice") or "{steps}" not in self.prompt:
            raise PlanlensError(
                'every and recent must be at least 1, mode "free" or "choice", and the prompt must hold {steps}'
            )
        object.__setattr__(self, "model", None if self.model is None else server_of(self.model))

    def __call__(self, turns: list[Turn], context: MonitorContext) -> Verdict | None:
        if (context.step + 1) % self.every:
            return None
        fields = {"{task}": context.task, "{steps}": as_lines(turns[-self.recent :])}
        prompt = re.sub(r"\{task\}|\{steps\}", lambda match: fields[match[0]], self.prompt)
        if self.mode == "choice":
            return read_verdict(
                context.choose(prompt, [f"Status: {name}" for name in _ASKED], self.temperature, self.model)
            )
        return read_verdict(context.write(prompt, self.max_new_tokens, self.temperature, self.model))


def as_lines(turns: Sequence[Turn]) -> str:
    def shown(text: str) -> str:
        line = " ".join(answer_of(text).split())
        return line if len(line) <= _SHOWN else f"{line[: _SHOWN // 2]} … {line[-_SHOWN // 2 :]}"

    return "\n".join(f"Seen: {shown(turn.observation)}\nAgent: {shown(turn.reply)}" for turn in turns)


def read_verdict(reply: str) -> Verdict:
    """The one status on the `Status:` line, or else the one in capitals. Anything else is unreadable."""
    text = answer_of(reply)

    def line(label: str) -> str:
        match = re.search(rf"""\b{label}[*"]*:[*\s"]*([^\n"]*)""", text, re.IGNORECASE)
        return match[1].strip() if match else ""

    words = _STATUS.findall(line("status")) or [word for word in _STATUS.findall(text) if word.isupper()]
    found = {re.sub("[ -]", "_", word.upper()) for word in words}
    if len(found) != 1 or is_thinking(text) or re.search(r"(?i)\bnot\W+" + _STATUS.pattern, line("status") or text):
        return Verdict(UNKNOWN, reason=f"unreadable verdict: {reply.strip()[:200]!r}")
    status = found.pop()
    return Verdict(status, float(status != ON_TRACK), line("reason"), line("guidance"))
