"""One episode's prompts: as recorded, with its parts labelled, and with one part dropped or filled in."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planlens.conditions.controls import FILLER
from planlens.episodes.episode import Episode
from planlens.episodes.parts import Part, parts_of, without
from planlens.errors import PlanlensError
from planlens.models.base import Model
from planlens.prompts.marks import LABEL, Mark
from planlens.prompts.steps import render_steps, step_replies
from planlens.prompts.tree import Prompt, common_prefix

_STAND_IN = "\ufdd3"


class Case:
    def __init__(self, model: Model, episode: Episode, tags: Sequence[str], keep_reasoning: bool) -> None:
        self.episode, self._template, self._indices = episode, model.template, episode.steps
        self._style = self._template.style(episode, keep_reasoning)
        if not self._indices or not self._indices[0]:
            raise PlanlensError("it needs a prompt, and then an assistant turn")
        self._texts = render_steps(self._template, episode, self._style)
        self._ids = self._template.encode(self._texts)
        self._replies = step_replies(self._template, episode, self._texts)
        sizes = [len(ids) + reply.action_end for ids, reply in zip(self._ids, self._replies, strict=True)]
        self.steps = next((step for step, size in enumerate(sizes) if model.window and size > model.window), len(sizes))
        if not self.steps:
            raise PlanlensError(
                f"its first step needs {sizes[0]} tokens, and the window is {model.window}: use another model"
            )
        self.left_out, self.size = len(sizes) - self.steps, sizes[self.steps - 1]
        self._span, self._offsets = functools.cache(self._find), functools.cache(self._token_places)
        # A part that the template drops from every prompt is no part of the context.
        found = [part for part in parts_of(episode, tags) if part.step < self.steps]
        self.parts = [part for part in found if len(self.span(part, part.step))]
        self.unseen = len(found) - len(self.parts)
        if not self.parts:
            raise PlanlensError(f"no text in its prompts has the tags {', '.join(tags)}: check them")

    def prompt(self, step: int, ids: np.ndarray | None = None) -> Prompt:
        """The step's prompt, or other ids in its place, followed by the recorded action."""
        ids, reply = self._ids[step] if ids is None else ids, self._replies[step]
        return Prompt(np.r_[ids, reply.through_action], np.array([len(ids) - 1]), reply.scored)

    def span(self, part: Part, step: int) -> range:
        """The positions of the part's text in the step's prompt."""
        last, span = self.steps - 1, self._span(part, self.steps - 1)
        same = len(span) and np.array_equal(self._ids[step][: span.stop], self._ids[last][: span.stop])
        return span if same else self._span(part, step)

    def labelled(self, step: int) -> list[Prompt]:
        """The step read at its last token and where it writes its action, with each token labelled by its part."""
        prompt, last = self.prompt(step), self.steps - 1
        labels = np.zeros(max(len(prompt.ids), self.size), int)
        shared = common_prefix(prompt.ids, self._ids[last])
        for number, part in enumerate(self.parts, 1):  # the reply takes its later labels, and so is computed once
            span = self.span(part, step if part.step <= step else last)
            labels[span.start : span.stop if part.step <= step else min(span.stop, shared)] = number
        positions = np.flatnonzero(labels[: len(prompt.ids)])
        marked = replace(prompt, scored=0, marks=(Mark(LABEL, positions, labels[positions]),))
        writing = np.arange(len(prompt.ids) - prompt.scored - 1, len(prompt.ids) - 1)
        return [marked, replace(marked, read=writing if len(writing) else marked.read)]

    def dropped(self, part: Part, step: int) -> Prompt:
        return self.prompt(step, self._template.encode([self._render(part, step, "")])[0])

    def filled(self, part: Part, step: int) -> Prompt:
        """The control: neutral tokens in the place of the part's, so that every other token keeps its position."""
        ids, span = self._ids[step].copy(), self.span(part, step)
        ids[span.start : span.stop] = np.resize(self._filler, len(span))
        return self.prompt(step, ids)

    @functools.cached_property
    def _filler(self) -> np.ndarray:
        return self._template.encode_raw(" " + " ".join(FILLER), start=False)

    def _render(self, part: Part, step: int, stand_in: str) -> str:
        before = self.episode.with_messages(self.episode.messages[: self._indices[step]])
        kept = [message for message in without(before, [part], stand_in) if message is not None]
        return self._template.render(kept, () if part.index < 0 else self.episode.tools, self._style)

    def _find(self, part: Part, step: int) -> range:
        """The tokens that change when the part's text does."""
        a, b = (
            np.frombuffer(text.encode("utf-32-le"), np.uint32)
            for text in (self._texts[step], self._render(part, step, _STAND_IN))
        )
        start = common_prefix(a, b)
        stop = len(a) - common_prefix(a[start:][::-1], b[start:][::-1])
        starts, ends = self._offsets(step)
        inside = np.flatnonzero((starts < stop) & (ends > start))
        return range(inside[0], inside[-1] + 1) if stop > start and len(inside) else range(0)

    def _token_places(self, step: int) -> np.ndarray:
        return np.array(self._template.token_offsets(self._texts[step], special=self._template.is_plain)).T
