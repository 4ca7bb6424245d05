"""Where agents put a plan in their text: a first thought, a numbered list, a JSON field, or the reply to a request."""

import re

from planlens.episodes.episode import Message

# Where a turn's action begins, and so where its thought ends.
ACTION = (
    r"(?:^[ \t>*#]*+(?i:action|code|(?:final )?answer)|(?<=\s)(?:ACTION|Action))(?: \d+)?\**:"
    r"|^> |```|<(?:tool_call|answer|code|action|execute\w*)>|<function="
)
PLAN_TOOLS = ("todowrite", "write_todos", "todo_write", "update_plan", "task_tracker")

_OPENING_TAG, _CLOSING_TAG = re.compile(r"<(?:think|thinking|plan)>"), re.compile(r"</(?:think|thinking|plan)>")
_LABEL = re.compile(r"^[ \t>*]*+(?i:thought|think|plan)(?: \d+)?\**:\**\s*+", re.MULTILINE)
_ACTION = re.compile(ACTION, re.MULTILINE)
_EMPTY_THOUGHT = re.compile(r"<think>\s*+</think>")
_FIELD = re.compile(r'"plan"\s*+:\s*+"((?:[^"\\]|\\.)++)"')
_ITEM = r"[ \t]*+(?:\*\*)?(?:Step )?{}[.):](?:\*\*)?[ \t]++\S[^\n]*+(?:\n[ \t]++(?!\d)\S[^\n]*+)*+"
_LIST = re.compile("^" + _ITEM.format("1") + r"(?:\n++" + _ITEM.format(r"(?!1\D)\d+") + ")++", re.MULTILINE)
_ANNOUNCES = re.compile(r"\b(plan|steps|approach|strategy|to-?do|I(?:'ll| will)(?! need| require))\b", re.IGNORECASE)
_ASKS = re.compile(r"\b(provide|confirm|details|information|options)\b", re.IGNORECASE)
_REQUEST = re.compile(
    r"\b(what|write|give|state|tell|describe|list|outline|share)\b.{0,40}"
    r"\byour ((whole|full|complete|entire|current|overall|detailed|step.by.step),? )*plan\b",
    re.IGNORECASE,
)
GO_ON = re.compile(
    r"((ok(ay)?|good|great|now|please|continue|proceed|go on|go ahead|with (the|your) (plan|task))[\s,.!]*+)+",
    re.IGNORECASE,
)


def find_thought(text: str) -> tuple[int, int] | None:
    """Where a turn's first thought lies, without its label or tags."""
    empty = _EMPTY_THOUGHT.search(text)
    start, found = empty.end() if empty else 0, []
    if (opening := _OPENING_TAG.search(text, start)) and (closing := _CLOSING_TAG.search(text, opening.end())):
        found.append((opening.start(), opening.end(), closing.start()))
    for label in _LABEL.finditer(text, start):
        action = _ACTION.search(text, label.end())
        if label.end() < (end := action.start() if action else len(text)):
            found.append((label.start(), label.end(), end))
            break
    for _, first, end in sorted(found):
        if inner := text[first:end].strip():
            return text.index(inner, first), text.index(inner, first) + len(inner)
    return None


def find_list(text: str) -> tuple[int, int] | None:
    """A numbered list that opens the turn or is announced as a plan, outside a code block."""
    for match in _LIST.finditer(text):
        before = text[max(0, match.start() - 400) : match.start()].strip()
        last_line = before.rpartition("\n")[2]
        if not before or (_ANNOUNCES.search(last_line) and not _ASKS.search(last_line)):
            return (
                None if text.count("```", 0, match.start()) % 2 else (match.end() - len(match[0].lstrip()), match.end())
            )
    return None


def find_field(text: str) -> tuple[int, int] | None:
    """The value of `"plan"` in a reply that is JSON."""
    match = _FIELD.search(text) if text.lstrip().removeprefix("```json").lstrip().startswith("{") else None
    return match.span(1) if match else None


def find_remark(message: Message) -> tuple[int, int] | None:
    """The unlabelled text before a turn's call, command or code block."""
    text, marked = message.content, message.ranges("action")
    starts = [match.start() for match in [_ACTION.search(text)] if match] + [start for start, _ in marked]
    before = text[: min(starts, default=len(text) * bool(message.tool_calls))].removeprefix("DISCUSSION")
    inner = before.strip().removesuffix("<command>").strip()
    is_sentence = len(inner.split()) >= 4 and not inner.startswith(("Tool call ", "{", "<"))
    return (text.index(inner), text.index(inner) + len(inner)) if is_sentence else None


def is_guard(request: Message, reply: Message) -> bool:
    """Whether a short user turn asks for the agent's plan, and the reply takes no action."""
    asks = request.role == "user" and len(request.content) <= 300 and _REQUEST.search(request.content)
    return bool(asks and reply.content.strip() and not reply.tool_calls and not _ACTION.search(reply.content))
