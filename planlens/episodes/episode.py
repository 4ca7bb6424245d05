"""Episode, Message and Span: frozen values, checked when they are made."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from planlens.episodes.account import Account
from planlens.episodes.calls import (
    Echo,
    action_only,
    call_id,
    echoes_of,
    plan_arguments,
    prose_of,
    tool_call,
    with_prose,
)
from planlens.episodes.grammar import action_label
from planlens.errors import PlanlensError

PLAN, GUARD, SETUP, REVISION = "plan", "guard", "setup", "revision"

STYLE = "planlens_style"  # in an episode's meta: how a template showed its tools while it was played

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "environment"),
    "assistant": ("assistant", "gpt", "chatgpt", "ai", "model", "bot", "agent", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "tool_result", "tool_response", "function_response"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_TASK_LINE = re.compile(r"(?:Your task is to|^Question|^Task):[ \t]*(\S.*)", re.MULTILINE)
_LABEL = re.compile(r"^[ \t>*#]*[^\W\d]+(?: \d+)?\**:\**\s*\Z", re.MULTILINE)
_OPENING_TAG = re.compile(r"<(\w+)>\s*\Z")


@dataclass(frozen=True)
class Span:
    """Characters `start` to `end` (exclusive) of a message's content."""

    tag: str
    start: int
    end: int


@dataclass(frozen=True)
class Message:
    """One turn. `tool_calls` are in OpenAI's form, and may have `tags`; `reasoning` is kept apart from the content."""

    role: str
    content: str = ""
    tags: tuple[str, ...] = ()
    spans: tuple[Span, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[Mapping[str, Any], ...] = ()
    tool_call_id: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        role = _ROLES.get(str(self.role).strip().lower())
        if role is None:
            raise PlanlensError(f"unknown role {self.role!r}: use one of {', '.join(_SPELLINGS)}")
        tags = (self.tags,) if isinstance(self.tags, str) else self.tags
        if not isinstance(tags, list | tuple | set) or not all(isinstance(tag, str) for tag in tags):
            raise PlanlensError(f'tags must be a list of strings, such as ["plan"], not {self.tags!r}')
        if not isinstance(self.content, str) or not isinstance(self.reasoning, str):
            raise PlanlensError("content and reasoning must be text")
        if not isinstance(self.spans, list | tuple) or not isinstance(self.tool_calls, list | tuple):
            raise PlanlensError("spans and tool_calls must be lists")
        try:
            (self.content + self.reasoning).encode()
        except UnicodeEncodeError as error:
            raise PlanlensError(
                f"character {error.start} is half of a surrogate pair, which no tokenizer reads: remove it"
            ) from None
        spans = sorted((_span(span, len(self.content)) for span in self.spans), key=lambda span: span.start)
        for i, span in enumerate(spans):
            if any(other.tag == span.tag and other.end > span.start for other in spans[:i]):
                raise PlanlensError(f"two {span.tag!r} spans overlap: join them into one")
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "tags", tuple(dict.fromkeys(tags)))
        object.__setattr__(self, "spans", tuple(spans))
        object.__setattr__(self, "tool_calls", tuple(tool_call(call) for call in self.tool_calls))

    @classmethod
    def from_dict(cls, raw: Any) -> Message:
        """A message from a chat dictionary. Keys that we do not know are ignored."""
        if isinstance(raw, Message):
            return raw
        if not isinstance(raw, Mapping) or "role" not in raw:
            raise PlanlensError(f'a message needs "role" and "content", but this is {str(raw)[:60]}')
        if "content" not in raw and not (raw.get("tool_calls") or raw.get("function_call")):
            raise PlanlensError(f'a message needs "content", but its keys are {", ".join(map(str, raw))}')
        old_style_call = [raw["function_call"]] if raw.get("function_call") else []
        return cls(
            role=raw["role"],
            content=_text(raw.get("content")),
            tags=raw.get("tags") or (),
            spans=raw.get("spans") or (),
            reasoning=_text(raw.get("reasoning") or raw.get("reasoning_content")),
            tool_calls=raw.get("tool_calls") or tuple(old_style_call),
            tool_call_id=call_id(raw.get("tool_call_id")) or None,
            name=str(raw["name"]) if raw.get("name") else None,
        )

    def to_dict(self) -> dict[str, Any]:
        optional = {
            "tags": list(self.tags),
            "spans": [vars(span).copy() for span in self.spans],
            "reasoning": self.reasoning,
            "tool_calls": list(self.tool_calls),
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        return {"role": self.role, "content": self.content} | {k: v for k, v in optional.items() if v}

    def ranges(self, tag: str) -> list[tuple[int, int]]:
        """The characters that carry `tag`: its spans, or else the whole content of a message so tagged."""
        spans = [(span.start, span.end) for span in self.spans if span.tag == tag]
        is_whole = not spans and tag in self.tags and not self.calls(tag)
        return [(0, len(self.content))] if is_whole else spans

    def calls(self, tag: str) -> list[int]:
        """The indices of the tool calls that carry `tag`."""
        return [index for index, call in enumerate(self.tool_calls) if tag in call.get("tags", ())]

    def texts(self, tag: str) -> list[str]:
        """Each stretch of text that carries `tag`, and then the prose of each call that does."""
        prose = ["\n".join(prose_of(self.tool_calls[index])) for index in self.calls(tag)]
        return [self.content[start:end] for start, end in self.ranges(tag)] + prose

    def with_texts(self, tag: str, texts: Sequence[str]) -> Message:
        message, ranges, calls = self, self.ranges(tag), list(self.tool_calls)
        for (start, end), text in reversed(list(zip(ranges, texts, strict=False))):
            message = message.splice(start, end, text)
        for index, text in zip(self.calls(tag), texts[len(ranges) :], strict=True):
            calls[index] = with_prose(calls[index], text)
        return replace(message, tool_calls=tuple(calls))

    def splice(self, start: int, end: int, text: str) -> Message:
        """Replace characters `start` to `end` by `text`. Spans follow their text; emptied ones go."""
        shift = len(text) - (end - start)
        spans = []
        for span in self.spans:
            if span.end <= start:
                spans.append(span)
            elif span.start >= end:
                spans.append(Span(span.tag, span.start + shift, span.end + shift))
            else:
                spans.append(Span(span.tag, min(span.start, start), max(span.end, end) + shift))
        content = self.content[:start] + text + self.content[end:]
        return replace(self, content=content, spans=tuple(s for s in spans if s.end > s.start))

    def cut(self, start: int, end: int, with_label: bool = True) -> Message:
        """Remove characters with their label (`Thought:`) or enclosing tags, and close the gap."""
        text = self.content
        opening = _OPENING_TAG.search(text, 0, start)
        if opening and (closing := re.compile(rf"\s*</{opening[1]}>").match(text, end)):
            start, end = opening.start(), closing.end()
        elif with_label and (label := _LABEL.search(text, 0, start)):
            rest = text[end:].split("\n", 1)[0]
            if not rest.strip() or ((action := action_label(rest)) and not rest[: action.start()].strip()):
                start = label.start()
        before, after = text[:start], text[end:]
        if not after.strip():
            start, end = len(before.rstrip()), len(text)
        elif not before or before.endswith("\n"):
            end = len(text) - len(after.lstrip())
        elif before.endswith(" ") and after[0].isspace():
            start -= 1
        return self.splice(start, end, "")

    def with_inline_reasoning(self) -> Message:
        """The same message with its reasoning field moved into the content, inside `<think>` tags."""
        if not self.reasoning:
            return self
        return replace(self.splice(0, 0, f"<think>\n{self.reasoning.strip()}\n</think>\n\n"), reasoning="")


@dataclass(frozen=True, repr=False)
class Episode:
    """One run of an agent. `meta` holds any other fields, such as `task` or `task_type`."""

    id: str
    messages: tuple[Message, ...]
    meta: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[Mapping[str, Any], ...] = ()
    format: str = field(default="planlens", compare=False)
    plan_source: str | None = None  # how planlens found the plan; None where the user tagged it
    _file: Path | None = field(default=None, compare=False)  # where it was read from, which no output may replace
    _account: Account = field(default=Account(), compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise PlanlensError("it has no list of messages")
        if not isinstance(self.meta, Mapping) or not isinstance(self.tools, list | tuple):
            raise PlanlensError("meta must be an object and tools a list")
        messages = []
        for index, raw in enumerate(self.messages):
            try:
                messages.append(Message.from_dict(raw))
            except PlanlensError as error:
                raise PlanlensError(f"message {index}: {error}") from None
        object.__setattr__(self, "id", str(self.id))
        object.__setattr__(self, "messages", tuple(messages))
        object.__setattr__(self, "tools", tuple(self.tools))

    def __repr__(self) -> str:
        plan = self.plan
        shown = plan if plan is None or len(plan) <= 50 else plan[:49] + "…"
        return f"Episode(id={self.id!r}, messages={len(self.messages)}, steps={len(self.steps)}, plan={shown!r})"

    @property
    def steps(self) -> list[int]:
        """For each step, the index of its message: the assistant turns not tagged `plan` or `setup`."""
        return [i for i, m in enumerate(self.messages) if m.role == "assistant" and not {PLAN, SETUP} & {*m.tags}]

    @property
    def offsets(self) -> list[int] | None:
        """For each step, its offset from the plan: +1 is the first step whose prompt holds it."""
        pieces = self.pieces(PLAN)
        if not pieces:
            return None
        steps, at = self.steps, pieces[0]
        before = sum(index < at for index in steps)
        skip_zero = at not in steps
        return [step - before + (skip_zero and step >= before) for step in range(len(steps))]

    @property
    def plan(self) -> str | None:
        """The plan's text, its pieces joined by blank lines."""
        texts = self.texts(PLAN)
        return "\n\n".join(texts) if texts else None

    @property
    def task(self) -> str:
        """`meta["task"]`, else a `Your task is to:`, `Question:` or `Task:` line, else the opening turns."""
        if self.meta.get("task") is not None:
            return str(self.meta["task"])
        opening = self.messages[: next(iter(self.steps), None)]
        given = [m for m in opening if m.role != "assistant" and not {PLAN, GUARD, SETUP} & {*m.tags}]
        text = "\n\n".join(m.content for m in [m for m in given if m.role == "user"] or given)
        lines = _TASK_LINE.findall(text)
        return (lines[-1] if lines else text).strip()

    @property
    def omitted(self) -> dict[str, int]:
        """What the log held that cannot be replayed, such as `{"image": 2}`."""
        counts = self.meta.get("omitted")
        return {str(k): n for k, n in counts.items() if isinstance(n, int)} if isinstance(counts, Mapping) else {}

    def pieces(self, tag: str) -> list[int]:
        """For each of `texts(tag)`, the index of its message."""
        return [index for index, message in enumerate(self.messages) for _ in message.texts(tag)]

    def texts(self, tag: str) -> list[str]:
        """Each piece of text that carries `tag`, in order."""
        return [text for message in self.messages for text in message.texts(tag)]

    def with_messages(self, messages: Iterable[Message]) -> Episode:
        """The same episode with other messages."""
        return replace(self, messages=tuple(messages))

    def with_plan(self, text: str | Sequence[str]) -> Episode:
        """The same episode with other text in the plan's place: one text for each of the plan's pieces."""
        texts, pieces = [text] if isinstance(text, str) else list(text), self.pieces(PLAN)
        if len(texts) != len(pieces):
            raise PlanlensError(f"the plan of {self.id!r} has {len(pieces)} pieces: give a text for each")
        messages = list(self.messages)
        for index in {*pieces}:
            own = [new for at, new in zip(pieces, texts, strict=True) if at == index]
            messages[index] = messages[index].with_texts(PLAN, own)
        for index, call, result, echo in echoes(self.messages, PLAN):
            new, old = (prose_of(some[index].tool_calls[call])[echo.item] for some in (messages, self.messages))
            if new != old:
                messages[result] = messages[result].splice(echo.start, echo.end, echo.quote(new))
        return self.with_messages(messages)

    def without_plan(self) -> Episode:
        """The same steps with no plan: a guard exchange goes whole, a span with its label, a call with its result."""
        steps, kept, gone = set(self.steps), [], set[int]()
        for index, message in enumerate(self.messages):
            whole = bool({PLAN, GUARD} & {*message.tags}) and index not in steps
            if not whole:
                message = _without_plan_arguments(message)
            calls = range(len(message.tool_calls)) if whole else message.calls(PLAN)
            gone.update(self.results(index, calls))
            if whole or index in gone:
                continue
            ranges = message.ranges(PLAN)
            for _ in ranges:
                message = message.cut(*message.ranges(PLAN)[-1])
            if calls:
                message = replace(
                    message, tool_calls=tuple(c for i, c in enumerate(message.tool_calls) if i not in calls)
                )
            if message.content or not ranges or index in steps:
                kept.append(message)
        return self.with_messages(kept)

    def results(self, index: int, calls: Sequence[int]) -> list[int]:
        """The indices of the results of some of a message's calls: by id, or where ids repeat by order."""
        ids, found = [call["id"] for call in self.messages[index].tool_calls], []
        for later in range(index + 1, len(self.messages) if calls else 0):
            if self.messages[later].role == "assistant":
                break
            if self.messages[later].role == "tool":
                found.append(later)
        if len(calls) == len(ids):
            return found
        if len({*ids}) == len(ids) and all(self.messages[later].tool_call_id in ids for later in found):
            return [later for later in found if ids.index(self.messages[later].tool_call_id) in calls]
        return [later for place, later in enumerate(found) if place in calls]

    def to_dict(self) -> dict[str, Any]:
        """As a record of our format."""
        optional = {"meta": dict(self.meta), "tools": list(self.tools), "plan_source": self.plan_source}
        messages = [message.to_dict() for message in self.messages]
        return {"id": self.id, "messages": messages} | {k: v for k, v in optional.items() if v}


def with_doubt(episode: Episode, doubt: str) -> Episode:
    """The same episode with a sign that its log was misread, which every analysis then notes."""
    account = replace(episode._account, doubts=(*episode._account.doubts, doubt))
    return replace(episode, _account=account)


def echoes(messages: Sequence[Message], tag: str) -> list[tuple[int, int, int, Echo]]:
    """Where results repeat a call with that tag, last first: the call's message, the call, the result, the echo."""
    found = {}
    for index, message in enumerate(messages):
        for call in message.calls(tag):
            for result in Episode("", tuple(messages)).results(index, [call]):
                for echo in echoes_of(message.tool_calls[call], messages[result].content):
                    found[result, echo.start] = index, call, result, echo
    return [found[place] for place in sorted(found, reverse=True)]


def _without_plan_arguments(message: Message) -> Message:
    """A call that carries the plan beside its own work, as Cline's do, loses only the plan."""
    carriers = [index for index in message.calls(PLAN) if plan_arguments(message.tool_calls[index])]
    calls = (action_only(call) if index in carriers else call for index, call in enumerate(message.tool_calls))
    return replace(message, tool_calls=tuple(calls)) if carriers else message


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float):
        return json.dumps(content)
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise PlanlensError(f"its content has a part of type {kind!r}: turn that into text")
        return "".join(part["text"] for part in content)
    raise PlanlensError(f"content must be text, not {type(content).__name__}")


def _span(raw: Any, length: int) -> Span:
    span = Span(raw.get("tag"), raw.get("start"), raw.get("end")) if isinstance(raw, dict) else raw  # type: ignore[arg-type]
    if not (isinstance(span, Span) and isinstance(span.tag, str) and type(span.start) is type(span.end) is int):
        raise PlanlensError(f'a span looks like {{"tag": "plan", "start": 0, "end": 80}}, not {raw!r}')
    if not 0 <= span.start < span.end <= length:
        raise PlanlensError(
            f"the {span.tag!r} span {span.start}:{span.end} does not lie within the {length} characters "
            "of its content: correct it (in a condition, change the plan with episode.with_plan)"
        )
    return span
