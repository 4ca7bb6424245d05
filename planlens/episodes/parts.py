"""An episode's context as parts that can be dropped one at a time."""

import bisect
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from more_itertools import map_reduce

from planlens.episodes.anatomy import Reply, opening_length
from planlens.episodes.calls import Call, plan_arguments, with_argument, with_arguments
from planlens.episodes.episode import Episode
from planlens.episodes.message import GUARD, PLAN, REQUEST, RESULT, REVISION, Message

TOOLS = "tools"
KINDS = ("system", TOOLS, "task", REQUEST, PLAN, GUARD, "thought", "action", "observation")
_OPENING = "opening"
_LABEL = 16  # characters that may stand around a plan and still be only its label


@dataclass(frozen=True)
class Part:
    """Characters of message `index` or of its `reasoning`, or some of its `calls`, or one `argument` of one call.

    With an `index` of −1 it is some of the episode's `tools`. `step` is the first step that sees it.
    """

    kind: str
    index: int
    step: int
    start: int = 0
    end: int = 0
    reasoning: bool = False
    calls: tuple[int, ...] = ()
    argument: str | None = None
    tools: tuple[int, ...] = ()

    @property
    def is_text(self) -> bool:
        return not (self.calls or self.tools)

    def text(self, episode: Episode) -> str:
        if self.tools:
            functions = [episode.tools[i].get("function", episode.tools[i]) for i in self.tools]
            if len(functions) == 1 and functions[0].get("description"):
                return f"{functions[0].get('name')}: {functions[0]['description']}"
            return ", ".join(str(function.get("name")) for function in functions)
        message = episode.messages[self.index]
        if self.argument is not None:
            value = message.tool_calls[self.calls[0]]["function"]["arguments"][self.argument]
            return f"{self.argument}={json.dumps(value, ensure_ascii=False)}"
        if self.calls:
            return "\n".join(f"{function['name']}({function['arguments']})" for function in self.functions(episode))
        return (message.reasoning if self.reasoning else message.content)[self.start : self.end]

    def functions(self, episode: Episode) -> list[Mapping[str, Any]]:
        """The name and arguments of each of its calls."""
        calls = episode.messages[self.index].tool_calls
        return [_share(calls[i], self.kind == PLAN)["function"] for i in self.calls]


def parts_of(episode: Episode, tags: Sequence[str] = ()) -> list[Part]:
    """In order: the tools, and each message's text by its kind. With `tags`, only the text that has one."""
    steps = episode.steps
    opening = opening_length(episode.messages)
    parts = [Part(TOOLS, -1, 0, tools=tuple(range(len(episode.tools))))] if episode.tools and not tags else []
    has_replied = False
    for index, message in enumerate(episode.messages):
        anatomy = episode.anatomy
        voice = _OPENING if index < opening else anatomy.replies.get(index) or anatomy.speakers[index]
        step = bisect.bisect_right(steps, index)
        # A call that only plans has its result before the first step.
        is_task = not step and message.role != "tool" and not (voice == RESULT and has_replied)
        has_replied |= isinstance(voice, Reply)
        parts += message.recalled(_parts_in, index, step, voice, tags, is_task)
    return parts


def _parts_in(
    message: Message, index: int, step: int, voice: Reply | str, tags: Sequence[str], is_task: bool
) -> list[Part]:
    """`voice` is the message's reply, or else its speaker."""
    base = Part("", index, step)
    parts: Iterable[Part]
    if tags:
        spans = sorted((*span, tag) for tag in tags for span in message.ranges(tag))
        parts = [replace(base, kind=tag, start=start, end=end) for start, end, tag in spans]
    elif voice == _OPENING or GUARD in message.tags:
        parts = [replace(base, kind="system" if voice == _OPENING else GUARD, end=len(message.content))]
    elif isinstance(voice, Reply):
        parts = _own_parts(voice, base)
    else:
        later = REQUEST if voice == REQUEST else "observation"
        parts = _around_plan(message, base, "task" if is_task else later, len(message.content))
    text = {True: message.reasoning, False: message.content}
    return [part for part in parts if part.calls or text[part.reasoning][part.start : part.end].strip()]


def without(episode: Episode, parts: Sequence[Part], stand_in: str = "") -> list[Message | None]:
    """Each message with the parts taken out, or None where nothing is left of it.

    A tool call and its results stay, emptied, until all of them are gone. So does a system turn, which a template
    would replace by its own.
    """
    messages = list(episode.messages)
    emptied = []
    for index, own in map_reduce((part for part in parts if part.index >= 0), attrgetter("index")).items():
        messages[index], is_empty = messages[index].recalled(_without, own, stand_in)
        emptied += [index] * is_empty
    gone = set[int]()
    for index in emptied:
        results = episode.results(index, range(len(messages[index].tool_calls)))
        if not any(messages[i].content.strip() for i in results):
            gone.update([index, *results])
    return [None if index in gone else message for index, message in enumerate(messages)]


def _without(original: Message, parts: list[Part], stand_in: str) -> tuple[Message, bool]:
    """One message without some of its parts, and whether it is a user's or an assistant's that has nothing left."""
    message = original
    bare = set[int]()
    for part in sorted(parts, key=lambda part: -part.start):
        calls = list(message.tool_calls)
        for i in part.calls:
            if part.argument is None:
                calls[i] = _emptied(calls[i], original.tool_calls[i], part.kind == PLAN, stand_in)
            else:
                calls[i] = with_argument(calls[i], part.argument, stand_in)
        if part.reasoning:
            reasoning = message.reasoning[: part.start] + stand_in + message.reasoning[part.end :]
            message = replace(message, reasoning=reasoning)
        elif part.calls:
            message = replace(message, tool_calls=tuple(calls))
        else:
            message = message.splice(part.start, part.end, stand_in)
        bare.update(i for i in part.calls if not calls[i]["function"]["arguments"])
    if stand_in:
        return message, False
    end = len(message.content.rstrip())
    message = message.splice(end, len(message.content), "") if end < len(message.content) else message
    is_empty = not (message.content or message.reasoning) and len(bare) == len(message.tool_calls)
    return message, is_empty and message.role in ("user", "assistant")


def tools_without(episode: Episode, parts: Sequence[Part], stand_in: str = "") -> list[Mapping[str, Any]]:
    """The tool definitions that are none of the parts. With a `stand_in`, a tool of that name takes their place."""
    gone = {number for part in parts for number in part.tools}
    parameters = {"type": "object", "properties": {stand_in: {"type": "string", "description": stand_in}}}
    blank = {"type": "function", "function": {"name": stand_in, "description": stand_in, "parameters": parameters}}
    tools = [blank if number in gone else tool for number, tool in enumerate(episode.tools)]
    return [tool for tool in tools if stand_in or tool is not blank]


def _is_shared(call: Call) -> bool:
    """Whether some of a call's arguments are a plan, and the others an action."""
    return bool({PLAN, REVISION} & {*call.get("tags", ())} and plan_arguments(call))


def _share(call: Call, of_plan: bool) -> Call:
    """The plan's share of a call, or the action's."""
    return with_arguments(call, lambda key: (key in plan_arguments(call)) == of_plan) if _is_shared(call) else call


def _emptied(call: Call, original: Call, of_plan: bool, stand_in: str) -> Call:
    name = call["function"]["name"]
    arguments = {stand_in: 0} if stand_in else {}
    if _is_shared(original):
        dropped = _share(original, of_plan)["function"]["arguments"]
        arguments |= with_arguments(call, lambda key: key not in dropped)["function"]["arguments"]
        if of_plan:
            return {**call, "function": {"name": name, "arguments": arguments}}
    return {**call, "function": {"name": stand_in or name, "arguments": arguments}}


def _own_parts(reply: Reply, base: Part) -> Iterator[Part]:
    message = reply.message
    length, planned = len(message.content), (*message.calls(PLAN), *message.calls(REVISION))
    if message.reasoning:
        yield replace(base, kind="thought", reasoning=True, end=len(message.reasoning))
    if {PLAN, REVISION} & {*message.tags} and not planned:
        yield replace(base, kind=PLAN, end=length)
        return
    acts = length if message.tool_calls else max([reply.action_start, *(end for _, end in message.ranges(PLAN))])
    yield from _around_plan(message, base, "thought", acts)
    yield replace(base, kind="action", start=acts, end=length)
    if planned:
        yield replace(base, kind=PLAN, calls=planned)
    if others := tuple(i for i, call in enumerate(message.tool_calls) if i not in planned or _is_shared(call)):
        yield replace(base, kind="action", calls=others)


def _around_plan(message: Message, base: Part, kind: str, stop: int) -> Iterator[Part]:
    at = 0
    for start, end in message.ranges(PLAN):
        start, end = at if start - at <= _LABEL else start, stop if stop - end <= _LABEL else end
        yield from (replace(base, kind=kind, start=at, end=start), replace(base, kind=PLAN, start=start, end=end))
        at = end
    yield replace(base, kind=kind, start=at, end=stop)
