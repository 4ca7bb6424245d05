"""Finding an episode's plan, and moving it into a guard exchange."""

import re
from dataclasses import replace

from planlens.episodes.episode import GUARD, PLAN, SETUP, Episode, Message, Span
from planlens.errors import PlanlensError

PlanChoice = str | int | re.Pattern[str] | None

GUARD_REQUEST = "Before you go on, write out your whole plan for this task, with its steps in order."
GUARD_RESUME = "Continue."
_MOVED = "moved to a guard"

# Where a turn's action begins, and so where its thought ends.
ACTION = (
    r"(?:^[ \t>*]*(?i:action|code|(?:final )?answer)|(?<=\s)(?:ACTION|Action))(?: \d+)?\**:"
    r"|^> |```|<(?:tool_call|answer|code|action|execute\w*)>|<function="
)
_THOUGHTS = [
    re.compile(r"<(?:think|thinking|plan)>\s*(\S.*?)\s*</(?:think|thinking|plan)>", re.DOTALL),
    re.compile(
        rf"^[ \t>*]*(?i:thought|think|plan)(?: \d+)?\**:\**\s*+(?!{ACTION})(\S.*?)\s*(?={ACTION}|\Z)",
        re.DOTALL | re.MULTILINE,
    ),
]
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>")
_ACKNOWLEDGEMENT = re.compile(r"ok(ay)?\.?", re.IGNORECASE)


def mark_plan(episode: Episode, plan: PlanChoice = None) -> Episode:
    """The episode with the chosen text tagged as its plan.

    `plan` is `"tag:NAME"`, `"step:N"` (or a number), `"regex:PATTERN"` (or a compiled pattern) or
    `"first-thought"`. By default a tagged plan is kept, and otherwise the first thought is taken.
    """
    choice = parse_choice(plan)
    if choice is None:
        found = episode if episode.pieces(PLAN) else _first_thought(episode)
    elif choice == ("tag", PLAN):
        found = episode if episode.pieces(PLAN) and not _is_guessed(episode) else None
    else:
        kind, value = choice
        episode = _unmark(episode)
        if kind == "tag":
            found = _by_tag(episode, value)
        elif kind == "step":
            found = _by_step(episode, int(value))
        elif kind == "regex":
            found = _by_pattern(episode, plan if isinstance(plan, re.Pattern) else re.compile(value))
        else:
            found = _first_thought(episode)
    if found is None:
        sought = ":".join(filter(None, choice)) if choice else 'a "plan" tag or span, then a first thought'
        raise PlanlensError(
            f"no plan found (looked for {sought}): tag it, or name it with --plan or plan= "
            "as tag:NAME, step:N or regex:PATTERN"
        )
    return found


def parse_choice(plan: PlanChoice) -> tuple[str, str] | None:
    """Check how a plan was named, and split that into its kind and value."""
    if plan is None:
        return None
    if isinstance(plan, re.Pattern):
        return "regex", plan.pattern
    kind, _, value = (f"step:{plan}" if isinstance(plan, int) else str(plan)).partition(":")
    if re.fullmatch(r"first[-_ ]thought", kind):
        return "first-thought", ""
    if kind == "regex" and value:
        try:
            re.compile(value)
        except re.error as error:
            raise PlanlensError(f"the plan's pattern {value!r} is no regular expression: {error}") from None
        return kind, value
    if (kind == "tag" and value) or (kind == "step" and value.isdecimal()):
        return kind, value
    raise PlanlensError(f"cannot name a plan by {plan!r}: use tag:NAME, step:N, regex:PATTERN or first-thought")


def move_plan_to_guard(episode: Episode, after: int = 2, request: str = GUARD_REQUEST) -> Episode:
    """Give the plan as the reply to a guard's `request`, once the agent has taken `after` steps.

    The turns then run: observation, request, plan, `Continue.`, next step.
    """
    episode = mark_plan(episode)
    bare = episode.without_plan()
    if not 0 <= after < len(bare.steps):
        raise PlanlensError(
            f"it has {len(bare.steps)} steps, so none would follow a guard after {after}: choose an earlier guard"
        )
    written_after = sum(index < episode.pieces(PLAN)[-1][0] for index in episode.steps)
    if written_after > after:
        raise PlanlensError(
            f"its plan was written after {written_after} steps, and a guard after {after} would show the "
            "model what had not happened yet: choose a later guard"
        )
    exchange = [
        Message("user", request, (GUARD,)),
        Message("assistant", episode.plan or "", (PLAN,)),
        Message("user", GUARD_RESUME, (GUARD,)),
    ]
    at = bare.steps[after]
    moved = bare.with_messages([*bare.messages[:at], *exchange, *bare.messages[at:]])
    return replace(moved, plan_source=f"{describe_plan(episode)}, {_MOVED} after {after} steps")


def describe_plan(episode: Episode) -> str:
    return episode.plan_source or ("tagged" if episode.pieces(PLAN) else "none found")


def find_thought(text: str) -> tuple[int, int] | None:
    """Where a turn's first thought lies, without its label or tags."""
    empty = _EMPTY_THOUGHT.search(text)
    matches = [m for pattern in _THOUGHTS if (m := pattern.search(text, empty.end() if empty else 0))]
    return min(matches, key=lambda match: match.start()).span(1) if matches else None


def _is_guessed(episode: Episode) -> bool:
    """Whether planlens tagged the plan where it stood, rather than the user or a move to a guard."""
    return episode.plan_source is not None and _MOVED not in episode.plan_source


def _unmark(episode: Episode) -> Episode:
    """Make way for another plan. A guard exchange stays in the context, and is still no step."""
    guessed = _is_guessed(episode)
    messages = []
    for message in episode.messages:
        tags = [tag for tag in message.tags if tag not in (PLAN, GUARD)]
        if not guessed and {PLAN, GUARD} & {*message.tags}:
            tags.append(SETUP)
        spans = tuple(span for span in message.spans if span.tag != PLAN)
        messages.append(replace(message, tags=tuple(tags), spans=spans))
    return episode.with_messages(messages)


def _mark(episode: Episode, index: int, message: Message, span: tuple[int, int], source: str) -> Episode:
    """Tag a stretch of `message`. Where the turn holds nothing else, the whole turn is the plan."""
    messages = list(episode.messages)
    if message.tool_calls or message.cut(*span).content.strip():
        messages[index] = replace(message, spans=(*message.spans, Span(PLAN, *span)))
    else:
        inner = () if span == (0, len(message.content)) else (Span(PLAN, *span),)  # the text without its label
        messages[index] = replace(message, tags=(*message.tags, PLAN), spans=(*message.spans, *inner))
        for answer in messages[index + 1 : index + 2]:
            if answer.role == "user" and _ACKNOWLEDGEMENT.fullmatch(answer.content.strip()):
                messages[index + 1] = replace(answer, tags=(*answer.tags, GUARD))
    return replace(episode, messages=tuple(messages), plan_source=source)


def _thought_of_step(episode: Episode, step: int, index: int, source: str) -> Episode | None:
    message = episode.messages[index].with_inline_reasoning()
    span = find_thought(message.content)
    return _mark(episode, index, message, span, f"{source} (step {step})") if span else None


def _first_thought(episode: Episode) -> Episode | None:
    found = (_thought_of_step(episode, *step, "first thought") for step in enumerate(episode.steps))
    return next(filter(None, found), None)


def _by_step(episode: Episode, step: int) -> Episode | None:
    if step >= len(episode.steps):
        return None
    index = episode.steps[step]
    message = episode.messages[index]
    if found := _thought_of_step(episode, step, index, "thought"):
        return found
    if not message.content.strip():
        return None
    return _mark(episode, index, message, (0, len(message.content)), f"the text of step {step}")


def _by_pattern(episode: Episode, pattern: re.Pattern[str]) -> Episode | None:
    # The agent's own turns come first, since instructions often quote the format being sought.
    steps = episode.steps
    for index in steps + [i for i, m in enumerate(episode.messages) if m.role != "assistant"]:
        message = episode.messages[index].with_inline_reasoning()
        for match in pattern.finditer(message.content):
            start, end = match.span(1 if pattern.groups else 0)
            if end > start:
                return _mark(episode, index, message, (start, end), f"pattern {pattern.pattern}")
    return None


def _by_tag(episode: Episode, tag: str) -> Episode | None:
    if not episode.pieces(tag):
        return None
    messages = [
        replace(m, tags=(*m.tags, PLAN))
        if tag in m.tags
        else replace(m, spans=(*m.spans, *(Span(PLAN, *piece) for piece in m.ranges(tag))))
        for m in episode.messages
    ]
    return replace(episode, messages=tuple(messages), plan_source=f"tag {tag}")
