"""The grammar of a turn's text: its think blocks, its thought and its action.

The agent's loop, the monitors, the plan finders and the conditions all read a turn by these rules.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

OPEN_THINK = "<think>"
CLOSE_THINK = "</think>"

# `Action:` is a label at the start of a line or of a sentence. Inside a sentence it is one only with a capital,
# and only in a turn that has no other: "my next action: find the mug" is prose.
_LABEL = r"(?:^[ \t>*#]*+|(?<=[.!?] ))action(?: \d+)?\**:\**+\s*+"
_ACTION_LABEL = re.compile(_LABEL, re.IGNORECASE | re.MULTILINE)
_LABEL_IN_A_SENTENCE = re.compile(r"(?<=\s)(?:ACTION|Action)(?: \d+)?\**:\**+\s*+")
_NEXT_LABEL = re.compile(r"\n[ \t>*#]*+(?:observation|thought|action)(?: \d+)?\**:", re.IGNORECASE)
_OTHER_OPENINGS = (
    r"^[ \t>*#]*+(?i:code|(?:final )?answer)(?: \d+)?\**:|```|<(?:tool_call|answer|code|action|execute\w*)>|<function="
)
_ACTION_OPENING = re.compile(_OTHER_OPENINGS + r"|^> (?! *(?i:think))", re.MULTILINE)
_ANY_OPENING = re.compile(_OTHER_OPENINGS + "|^> ", re.MULTILINE)
_PROMPTED = re.compile(r"^> *(?!think:|actionpath:)(\S.*)", re.IGNORECASE | re.MULTILINE)
_ENCLOSED = re.compile(r"```\w*\n(?P<code>.*?)```|<(tool_call|action|code|execute\w*)>(?P<tagged>.*?)</\2>", re.DOTALL)
_DRESSED = re.compile(r"""(?P<mark>\*\*|[`"'])(?P<inner>(?:(?!(?P=mark)).)+)(?P=mark)\.?|(?P<sentence>.*[\w\]])\.""")
_BEFORE_ACTION = re.compile(r"""(?:[*#]*\baction(?: \d+)?\**:[\s*`"']*|> |```\w*|<\w+>)\s*\Z""", re.IGNORECASE)
_THOUGHT_LABEL = re.compile(r"^[ \t>*]*+(?i:thought|think|plan)(?: \d+)?\**:\**\s*+", re.MULTILINE)
_THOUGHT_OPENS = re.compile(r"<(?:think|thinking|plan)>")
_THOUGHT_CLOSES = re.compile(r"</(?:think|thinking|plan)>")

ACTION_WRITTEN = re.compile(_LABEL + r"\S[^\n]*(?=\n)", re.IGNORECASE | re.MULTILINE)  # where a live reply can stop


class ThinkBlock(NamedTuple):
    """The places of a block in its text, with and without its tags."""

    start: int
    inner_start: int
    inner_end: int
    end: int


def think_blocks(text: str) -> list[ThinkBlock]:
    """With no opening tag a block starts with the turn. With no closing tag it ends at the action."""
    blocks: list[ThinkBlock] = []
    opening = None
    for tag in re.finditer("</?think>", text):
        if tag[0] == OPEN_THINK:
            opening = opening or tag
        elif opening or not blocks:
            blocks.append(ThinkBlock(*(opening.span() if opening else (0, 0)), *tag.span()))
            opening = None
    if opening:
        end = action_opening(text, opening.end())
        blocks.append(ThinkBlock(*opening.span(), end, end))
    return blocks


def answer_of(text: str) -> str:
    """What follows the last think block."""
    return text.rpartition(CLOSE_THINK)[2]


def is_thinking(text: str) -> bool:
    """Whether the text ends inside a think block."""
    return OPEN_THINK in answer_of(text)


def opens_thought(prompt: str) -> bool:
    """Whether a prompt ends by opening a think block, as R1-Distill's and Qwen3.5's do."""
    return prompt.rstrip().endswith(OPEN_THINK)


def after_reasoning(pattern: re.Pattern[str], thinking: bool) -> re.Pattern[str]:
    """The pattern, matched only once a think block has closed. `thinking` says that the prompt opened one."""
    opening = r".*?</think>" if thinking else r"\s*<think>.*?</think>|(?!\s*<think>)"
    return re.compile(rf"\A(?s:(?:{opening}).*?)(?:{pattern.pattern})", pattern.flags)


def action_label(text: str, start: int = 0) -> re.Match[str] | None:
    return _ACTION_LABEL.search(text, start) or _LABEL_IN_A_SENTENCE.search(text, start)


def action_opening(text: str, start: int = 0, or_thought: bool = False) -> int:
    """Where an action's label, tag or fence begins, or else the end of the text.

    With `or_thought`, a line such as `> think: …` counts as well.
    """
    other = (_ANY_OPENING if or_thought else _ACTION_OPENING).search(text, start)
    return min((match.start() for match in (action_label(text, start), other) if match), default=len(text))


def find_action(text: str) -> tuple[int, int]:
    """Where a logged turn's action lies: after `Action:`, or in the last block of code, or on the last `> ` line.

    A turn with none of these is all action, but for its reasoning.
    """
    start = len(text) - len(answer_of(text))
    if labelled := _labelled_action(text):
        return labelled if "\n" in text[slice(*labelled)] else _undressed(text, *labelled)
    found = [match.span(match.lastgroup or 0) for match in _ENCLOSED.finditer(text, start)]
    found = found or [(start + m.start(1), start + m.end(1)) for m in _PROMPTED.finditer(text[start:])]
    return _stripped(text, *(found[-1] if found else (start, len(text))))


def find_command(reply: str, choices: Sequence[str], finished: bool) -> tuple[int, int] | None:
    """Where a live reply's command lies: on the first line of its labelled action, or all of it if it is admissible.

    A command that the length limit may have cut short is none.
    """
    if is_thinking(reply):
        return None
    admissible = {choice.lower() for choice in choices}
    if labelled := _labelled_action(reply):
        line, line_break, _ = reply[labelled[0] :].partition("\n")
        if not (finished or line_break):
            return None
        place = labelled[0], labelled[0] + len(line.rstrip())
        return place if line.rstrip().lower() in admissible else _undressed(reply, *place)
    bare = answer_of(reply).strip(" \n.")
    if finished and bare and bare.lower() in admissible:
        return reply.rindex(bare), reply.rindex(bare) + len(bare)
    return None


def with_label(text: str, action_start: int) -> int:
    """Where the label, tag or fence just before an action begins."""
    label = _BEFORE_ACTION.search(text, max(0, action_start - 40), action_start)
    return label.start() if label else action_start


def find_thought(text: str) -> tuple[int, int] | None:
    """Where a turn's first thought lies, without its label or tags."""
    empty = re.search(r"<think>\s*+</think>", text)
    start = empty.end() if empty else 0
    found = []
    if (opening := _THOUGHT_OPENS.search(text, start)) and (closing := _THOUGHT_CLOSES.search(text, opening.end())):
        found.append((opening.start(), opening.end(), closing.start()))
    for label in _THOUGHT_LABEL.finditer(text, start):
        if label.end() < (end := action_opening(text, label.end(), or_thought=True)):
            found.append((label.start(), label.end(), end))
            break
    return next((_stripped(text, first, end) for _, first, end in sorted(found) if text[first:end].strip()), None)


def _labelled_action(text: str) -> tuple[int, int] | None:
    """From the label to the next label, so that an `Action Input:` line or a block of code belongs to it."""
    answer = answer_of(text)
    label = action_label(answer)
    if label is None or label.end() == len(answer):
        return None
    start = len(text) - len(answer) + label.end()
    following = _NEXT_LABEL.search(text, start)
    return _stripped(text, start, following.start() if following else len(text))


def _undressed(text: str, start: int, end: int) -> tuple[int, int]:
    """Without quotes, bold marks or a full stop."""
    dressed = _DRESSED.fullmatch(text, start, end)
    return dressed.span("inner" if dressed["inner"] else "sentence") if dressed else (start, end)


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    inner = text[start:end]
    first = start + len(inner) - len(inner.lstrip())
    return first, first + len(inner.strip())
