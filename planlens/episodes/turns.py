"""An episode as a monitor sees it: what the agent was told, said and did at each step."""

import json
import re
from dataclasses import dataclass

from planlens.episodes.episode import Episode, Message

_LABELLED = re.compile(r"(?:^[ \t>*#]*|(?<=\s))action(?: \d+)?\**:\**\s*(\S.*)", re.IGNORECASE | re.DOTALL)
_PROMPTED = re.compile(r"^> *(?!think:|actionpath:)(\S.*)", re.IGNORECASE | re.MULTILINE)
_ENCLOSED = re.compile(r"```\w*\n(.*?)```|<(tool_call|action|code|execute\w*)>(.*?)</\2>", re.DOTALL)
_OPENING = re.compile(r"(?:[*#]*\baction(?: \d+)?\**:\**|> |```\w*|<\w+>)\s*\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Turn:
    """One step: the `observation` before it, the whole `reply`, and the `action` in that."""

    observation: str
    reply: str
    action: str


def action_in(reply: str) -> str:
    """What follows `Action:`, or the last `> ` line, or the last block of code, or else all but the reasoning."""
    text = reply.rpartition("</think>")[2]
    if match := _LABELLED.search(text):
        return match[1].strip()
    found = [block or tagged for block, _, tagged in _ENCLOSED.findall(text)] or _PROMPTED.findall(text)
    return (found[-1] if found else text).strip()


def action_start(message: Message) -> int:
    """Where the action begins in a turn's text, its label included."""
    text, action = message.content, action_of(message)
    at = next((start for start, _ in message.ranges("action")), max(0, text.rfind(action)))
    label = _OPENING.search(text, max(0, at - 40), at)
    return label.start() if label else at


def action_of(message: Message) -> str:
    if spans := message.ranges("action"):
        return " ".join(message.content[start:end] for start, end in spans)
    calls = [json.dumps(call["function"], ensure_ascii=False, sort_keys=True) for call in message.tool_calls]
    return "\n".join(calls) or action_in(message.content)


def turns_of(episode: Episode) -> list[Turn]:
    turns: list[Turn] = []
    start = 0
    for index in episode.steps:
        told = [
            m.content for m in episode.messages[start:index] if m.role in ("user", "tool") and "guard" not in m.tags
        ]
        message, start = episode.messages[index], index + 1
        action = action_of(message)
        reply = "\n".join(filter(None, [message.content, action if message.tool_calls else ""]))
        turns.append(Turn("\n".join(told if turns else told[-1:]), reply, action))
    return turns


def times_before(turns: list[Turn]) -> list[int]:
    """For each step, how often its action has already occurred, whatever its case and spacing."""
    seen: dict[str, int] = {}
    counts = []
    for turn in turns:
        action = " ".join(turn.action.lower().split())
        counts.append(seen.get(action, 0))
        seen[action] = counts[-1] + 1
    return counts


def jaccard(a: str, b: str) -> float:
    """The share of their words that two texts have in common."""
    ours, theirs = (set(re.findall(r"\w+", text.lower())) for text in (a, b))
    return len(ours & theirs) / len(ours | theirs) if ours or theirs else 1.0
