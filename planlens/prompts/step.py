"""One prompt, with the reply that follows it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from planlens.episodes.episode import Episode, Message
from planlens.episodes.grammar import OPEN_THINK, opens_thought
from planlens.errors import PlanlensError
from planlens.prompts.reply import render_reply, reply_opening
from planlens.prompts.spans import changed_range, tagged_ranges, tokens_in
from planlens.prompts.template import Chat, Template, visible
from planlens.prompts.where import Place, Where

Ids = Sequence[int] | np.ndarray
NOTHING = np.empty(0, np.int32)
_OBSERVATION = "\0observation"  # a tag that no user has


@dataclass(frozen=True, eq=False)
class Reply:
    """`action` is the indices of the ids that hold the turn's `action` span, or of them all if it has none."""

    text: str
    ids: np.ndarray
    action: np.ndarray
    note: str | None = None


class StepPrompt:
    """One row of `step_prompts`: what the model reads at a step, and the recorded reply.

    `ids` are the prompt's tokens, `labels` the row's columns, and `episode` the episode under the row's condition.
    The methods that start with `with_` give a changed copy. Every primitive takes a list of these.
    """

    def __init__(
        self,
        template: Template,
        chat: Chat | None,
        episode: Episode | None = None,
        recorded: Message | None = None,
        labels: Mapping[str, Any] | None = None,
    ) -> None:
        self.episode = episode
        self.labels = dict(labels or {})
        self.edits: tuple[Any, ...] = ()
        self._template = template
        self._chat = chat  # None for bare text or ids
        self._recorded = recorded
        self._prefill = ""  # as the template would write it
        self._given_prefill = ""
        self._has_own_ids = False
        self._origin: StepPrompt | None = None  # the same step as recorded, whose reply this one shares

    def __repr__(self) -> str:
        place = "".join(f"{key} {self.labels[key]}, " for key in ("episode", "step", "condition") if key in self.labels)
        return f"StepPrompt({place}{len(self.ids)} tokens)"

    @property
    def messages(self) -> tuple[Message, ...]:
        """What the agent saw at this step."""
        return self._chat.messages if self._chat else ()

    @property
    def text(self) -> str:
        """Exactly what the model reads."""
        return self._template.tokenizer.decode(self.ids) if self._has_own_ids else visible(self._text)

    @property
    def reply_text(self) -> str:
        """Exactly what is scored after the prompt."""
        return visible(self._reply.text)

    @property
    def reply_ids(self) -> np.ndarray:
        """The tokens of `reply_text`."""
        return self._reply.ids

    @property
    def tokens(self) -> list[str]:
        """The text of each token of the prompt, and then of the reply."""
        return self._template.tokenizer.batch_decode(np.r_[self.ids, self.reply_ids][:, None].tolist())

    @cached_property
    def ids(self) -> np.ndarray:
        return self._template.encode([self._text])[0]

    def positions(self, where: Place | Where) -> np.ndarray:
        """The positions that a place such as `"span:plan"` or `"action[0]"` names. The reply's follow the prompt's."""
        where = Where.parse(where)
        return self._positions(where, len(self.ids) + (len(self.reply_ids) if where.needs_reply else 0))

    def positions_changed_in(self, other: "StepPrompt") -> np.ndarray:
        """The positions from the first to the last token whose text is different in another prompt."""
        found = tokens_in(self._offsets, changed_range(self._text, other._text))
        return np.arange(found[0], found[-1] + 1) if len(found) else found

    def with_context(self, messages: Iterable[Any], tools: Iterable[Mapping[str, Any]] | None = None) -> "StepPrompt":
        """The same step after other messages, and perhaps other tools."""
        chat = self._needed_chat("another context")
        tools = chat.tools if tools is None else tuple(tools)
        changed = self._with(_chat=replace(chat, messages=tuple(map(Message.from_dict, messages)), tools=tools))
        changed._has_own_ids = False
        changed._forget("_rendered", "_text", "ids", "_offsets", "_reply")
        changed._origin = self._origin or self
        return changed.with_prefill(self._given_prefill)

    def with_prefill(self, prefill: str) -> "StepPrompt":
        """The prompt with the start of a reply after it. The reply is then what follows that in the recorded turn."""
        if not prefill:
            return self
        text = self._template.escape(prefill)
        if not text.startswith(OPEN_THINK):
            text = self._opening + text
        elif opens_thought(self._rendered):
            text = text.removeprefix(OPEN_THINK).lstrip()
        changed = self._with(_prefill=text, _given_prefill=prefill, _origin=None)
        changed._forget("_text", "ids", "_offsets", "_reply")
        return changed

    def with_reply(self, reply: str | Ids) -> "StepPrompt":
        """The same prompt, followed by other text or ids.

        What the template writes before a reply's text, such as a closed think block, joins the prompt, unless
        the text itself opens with a tag.
        """
        changed = self._with(ids=self.ids)
        if not isinstance(reply, str):
            ids = np.asarray(reply, np.int32)
            reply = self._template.tokenizer.decode(ids)
        elif self._chat is None:
            ids = self._template.encode_raw(reply, start=False)
        else:
            opening = "" if self._prefill else self._opening
            if not opening.strip():
                reply = opening + reply
            elif not reply.lstrip().startswith("<") and "think>" not in reply:
                changed._prefill = opening
                changed._forget("_text", "ids", "_offsets")
            ids = self._template.encode_continuation(changed._text, reply)
        return changed._with(_reply=Reply(reply, ids, np.arange(len(ids))))

    def with_ids(self, ids: Ids) -> "StepPrompt":
        """The same step with other tokens in the prompt. Spans are found only if the count stays the same."""
        chat = self._chat if len(ids) == len(self.ids) else None
        return self._with(ids=np.asarray(ids, np.int32), _has_own_ids=True, _chat=chat, _reply=self._reply)

    def with_edits(self, *edits: Any) -> "StepPrompt":
        """The same prompt with edits of its own, which are made after those that a primitive is given."""
        return self._with(edits=(*self.edits, *edits))

    def with_labels(self, **labels: Any) -> "StepPrompt":
        """The same prompt with more columns."""
        return self._with(labels=self.labels | labels)

    def _with(self, **changes: Any) -> "StepPrompt":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    def _needed_chat(self, what: str) -> Chat:
        if self._chat is None:
            raise PlanlensError(f"{what} needs an episode or a list of messages: in bare text, give positions")
        return self._chat

    @cached_property
    def _rendered(self) -> str:
        return self._template.render(self._chat) if self._chat else self._template.tokenizer.decode(self.ids)

    @cached_property
    def _text(self) -> str:
        return self._rendered + self._prefill

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.array(self._template.token_offsets(self._text, special=self._template.is_plain))

    @property
    def _opening(self) -> str:
        return reply_opening(self._template, self._needed_chat("a prefill"), self._rendered)

    @cached_property
    def _reply(self) -> Reply:
        if self._recorded is None or self._chat is None:
            return Reply("", NOTHING, NOTHING)
        # Some templates write no generation header after a tool's result, and then the reply begins differently.
        if self._origin and _ends_in_a_result(self._origin) == _ends_in_a_result(self):
            return self._origin._reply
        chat = self._chat
        whole, note = render_reply(self._template, chat, self._rendered, self._recorded)
        start = len(self._prefill)
        if not whole.startswith(self._prefill):
            before, found, _ = whole.rpartition(self._given_prefill)
            if not found:
                return Reply("", NOTHING, NOTHING, "some recorded replies do not hold the prefill, and are not scored")
            start = len(before + found)
        ids, offsets = self._template.continuation(self._text, whole[start:])
        action: np.ndarray = np.arange(len(ids))
        if self._recorded.ranges("action"):

            def render(messages: tuple[Message, ...]) -> str:
                return render_reply(self._template, chat, self._rendered, messages[0])[0]

            ranges = tagged_ranges(render, (self._recorded,), "action", whole)
            inside = tokens_in(offsets, [(first - start, stop - start) for first, stop in ranges])
            action = action[inside[0] : inside[-1] + 1] if len(inside) else NOTHING
        return Reply(whole[start:], np.array(ids, np.int32), action, note)

    def _positions(self, where: Where, total: int) -> np.ndarray:
        """As `positions`, where the prompt and what follows it have `total` tokens."""
        length = len(self.ids)
        if where.region == "positions":
            return _given_positions(where.value, length, total)
        if where.region == "function":
            return np.asarray(where.value(self), int).reshape(-1)
        if where.region in ("span", "observation"):
            found = self._span(where.value if where.region == "span" else _OBSERVATION)
        elif where.region == "action":
            found = length + self._reply.action
        else:
            start = {"all": 0, "prompt": 0, "last": length - 1, "onward": length - 1}.get(where.region, length)
            found = np.arange(start, total if where.needs_reply else length)
        return found[where.part]

    def _span(self, tag: str) -> np.ndarray:
        chat = self._needed_chat("the observation" if tag == _OBSERVATION else f"span:{tag}")
        messages = chat.messages
        if tag == _OBSERVATION:
            start = max((i + 1 for i, m in enumerate(messages) if m.role in ("assistant", "system")), default=0)
            messages = (*messages[:start], *(replace(message, tags=(tag,)) for message in messages[start:]))

        def render(some: tuple[Message, ...]) -> str:
            return self._template.render(replace(chat, messages=some))

        return tokens_in(self._offsets, tagged_ranges(render, messages, tag, self._rendered))


def _ends_in_a_result(prompt: StepPrompt) -> bool:
    return any(message.role == "tool" for message in prompt.messages[-1:])


def _given_positions(given: slice | np.ndarray, length: int, total: int) -> np.ndarray:
    is_slice = isinstance(given, slice)
    for position in (given.start or 0, given.stop or 0) if isinstance(given, slice) else given:
        if not -length <= position < length + is_slice:
            raise PlanlensError(
                f"there is no position {position} in a prompt of {length} tokens: use 0 to {length - 1}"
            )
    if isinstance(given, slice):
        start, stop, _ = given.indices(length)
        return np.arange(start, total if given.stop is None else stop)
    return np.unique(given % length)
