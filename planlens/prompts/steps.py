"""The prompt of each step of an episode, and where to read in it."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from planlens.episodes.calls import map_prose, prose_of
from planlens.episodes.episode import PLAN, Episode, Message, echoes
from planlens.errors import PlanlensError
from planlens.prompts.template import Style, Template, as_text, shows
from planlens.prompts.tree import Prompt

OPEN_THOUGHT = "<think>\n"  # how some templates end a prompt
_BRACKETS = [chr(code) for code in range(0xFDD3, 0xFDF0)]  # noncharacters, which follow a span through a template


@dataclass(frozen=True, eq=False)
class Reply:
    """A step's recorded turn as ids. The action is the ids from `action` up to `action_end`."""

    ids: np.ndarray
    action: int
    action_end: int

    @property
    def through_action(self) -> np.ndarray:
        return self.ids[: self.action_end]

    @property
    def scored(self) -> int:
        """How many of the last ids of `through_action` are the action."""
        return max(0, self.action_end - self.action)


def check_read(read: str) -> None:
    if not re.fullmatch(r"last|reply(:[1-9]\d*)?|span:.+", str(read)):
        raise PlanlensError(f"cannot read {read!r}: use last, reply, reply:N or span:TAG")


def render_steps(template: Template, episode: Episode, style: Style) -> list[str]:
    return [template.render(episode.messages[:index], episode.tools, style) for index in episode.steps]


def new_text(episode: Episode) -> list[str]:
    """For each step, what its prompt holds that the one before did not."""
    return ["\n".join(map(as_text, episode.messages[a:b])) for a, b in pairwise([0, *episode.steps])]


def step_replies(template: Template, episode: Episode, texts: Sequence[str]) -> list[Reply]:
    return [reply_of(template, episode.messages[i], prompt) for i, prompt in zip(episode.steps, texts, strict=True)]


def reply_of(template: Template, message: Message, prompt: str) -> Reply:
    """What the agent said after `prompt`. The action is its `action` span, or else all of it."""
    message = message.with_inline_reasoning()
    if prompt.endswith(OPEN_THOUGHT) and (opening := re.match(r"<think>\s*", message.content)):
        message = message.splice(0, opening.end(), "")
    text = as_text(message)
    gap = template.reply_gap if text else ""
    ids = template.encode_continuation(prompt, gap + template.escape(text))
    action, end = 0, len(ids)
    if ranges := message.ranges("action"):
        # A token that straddles the span's start belongs to the action.
        before = template.encode_continuation(prompt, (gap + template.escape(text[: ranges[0][0]])).rstrip(" "))
        action = next((i for i, token in enumerate(before[: len(ids)]) if token != ids[i]), len(before))
        end = min(end, len(template.encode_continuation(prompt, gap + template.escape(text[: ranges[-1][1]]))))
    return Reply(ids, action, end)


def step_prompts(
    template: Template,
    episode: Episode,
    style: Style,
    texts: Sequence[str],
    read: str = "last",
    replies: Sequence[Reply] = (),
    score: bool = False,
) -> list[Prompt | None]:
    """One prompt a step, or None where there is nothing to read: an empty reply, a span not yet written."""
    prompts: list[Prompt | None] = []
    for step, (index, ids) in enumerate(zip(episode.steps, template.encode(texts), strict=True)):
        positions = np.array([len(ids) - 1])
        if read.startswith("span:"):
            find_span = span_finder(template, episode.messages[:index], episode.tools, style)
            positions = find_span(read.removeprefix("span:"))
        if read.startswith("reply"):
            reply = replies[step]
            if score and reply.action_end < len(reply.ids):
                raise PlanlensError("text follows an action span: read the reply and score it in separate runs")
            positions = len(ids) + np.arange(len(reply.ids))[-int(read.partition(":")[2] or 0) :]
            ids = np.concatenate([ids, reply.ids])
        elif score:
            ids = np.concatenate([ids, replies[step].through_action])
        scored = replies[step].scored if score else 0
        prompts.append(Prompt(ids, positions, scored) if len(positions) else None)
    return prompts


def dropped_text(episode: Episode, texts: Sequence[str]) -> set[str]:
    """What the template keeps from the last step's prompt: `reasoning`, or the text of some role."""
    earlier = episode.messages[: episode.steps[-1]]
    dropped = {f"{m.role} text" for m in earlier if not shows(texts[-1], m.content.rpartition("</think>")[2])}
    return dropped | ({"reasoning"} if dropped_reasoning(earlier, texts[-1]) else set())


def dropped_reasoning(messages: Sequence[Message], prompt: str) -> list[str]:
    inline = [part for m in messages for part in re.split("</?think>", m.content.rpartition("</think>")[0])]
    thoughts = [*inline, *(message.reasoning for message in messages)]
    return [thought for thought in thoughts if not shows(prompt, thought)]


def drops_unevenly(a: Episode, a_texts: Sequence[str], b: Episode, b_texts: Sequence[str]) -> bool:
    """Whether the template drops reasoning from one of two runs that it shows in the other.

    Qwen3's keeps reasoning only after the last user turn, so a guard exchange decides what it drops.
    """
    return any(
        shows(other, thought)
        for episode, texts, others in [(a, a_texts, b_texts), (b, b_texts, a_texts)]
        for index, text, other in zip(episode.steps, texts, others, strict=True)
        for thought in dropped_reasoning(episode.messages[:index], text)
    )


def shows_plan(episode: Episode, texts: Sequence[str]) -> bool:
    """Whether any of the plan reaches any step's prompt."""
    pieces = [piece.rpartition("</think>")[2].strip() or piece for piece in episode.texts(PLAN)]
    pieces += [prose for m in episode.messages for i in m.calls(PLAN) for prose in prose_of(m.tool_calls[i]) if prose]
    return any(shows(text, piece) for text in texts for piece in pieces)


def dropped_note(kind: str) -> str:
    cure = "keep it with keep_reasoning=True or --keep-reasoning" if kind == "reasoning" else "try another template"
    return f"the chat template drops earlier {kind} from the prompts, so the model never sees it: {cure}"


def span_finder(
    template: Template, messages: Sequence[Message], tools: Sequence[Any], style: Style
) -> Callable[[str], np.ndarray]:
    """A function from a tag to the positions of its text, in the prompt that these messages make."""

    @functools.cache
    def find(tag: str) -> np.ndarray:
        text = template.render(messages, tools, style)
        mark = next((mark for mark in _BRACKETS if mark not in text), _BRACKETS[0])
        bracketed = [_bracket(message, tag, mark) for message in messages]
        for *_, index, (start, end, _, _) in echoes(messages, tag):
            if not messages[index].ranges(tag):
                bracketed[index] = bracketed[index].splice(end, end, mark).splice(start, start, mark)
        parts = template.render(bracketed, tools, style).split(mark)
        if "".join(parts) != text or len(parts) % 2 == 0:
            raise PlanlensError(f"the chat template rewrites the {tag!r} span, so it cannot be found in the prompt")
        bounds = np.cumsum([len(part) for part in parts])[:-1].reshape(-1, 2)
        offsets = np.array(template.token_offsets(text, special=template.is_plain))
        return np.flatnonzero(((offsets[:, :1] < bounds[:, 1]) & (offsets[:, 1:] > bounds[:, 0])).any(axis=1))

    return find


def _bracket(message: Message, tag: str, mark: str) -> Message:
    for start, end in reversed(message.ranges(tag)):
        inner = message.content[start:end]
        if inner.strip():  # brackets inside the white space, which templates trim
            start, end = start + len(inner) - len(inner.lstrip()), start + len(inner.rstrip())
            message = message.splice(end, end, mark).splice(start, start, mark)
    calls = [
        map_prose(call, lambda text: mark + text + mark) if i in message.calls(tag) else call
        for i, call in enumerate(message.tool_calls)
    ]
    return replace(message, tool_calls=tuple(calls)) if message.calls(tag) else message
