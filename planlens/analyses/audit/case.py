"""One episode's prompts: as recorded, and with one part dropped or filled in."""

import functools
from collections.abc import Sequence

import numpy as np

from planlens.episodes.parts import Part, parts_of, without
from planlens.errors import PlanlensError
from planlens.prompts.step import StepPrompt

_STAND_IN = "\ufdd3"


class Case:
    """`prompts` has one for each step that fits the window."""

    def __init__(self, prompts: list[StepPrompt], tags: Sequence[str]) -> None:
        assert prompts[0].episode is not None
        self.prompts = prompts
        self.episode = prompts[0].episode
        if not prompts[0].messages:
            raise PlanlensError("it needs a prompt, and then an assistant turn")
        self._span = functools.cache(self._find)
        # A part that the template drops from every prompt is no part of the context.
        found = [part for part in parts_of(self.episode, tags) if part.step < len(prompts)]
        self.parts = [part for part in found if len(self.span(part, part.step))]
        if not self.parts:
            raise PlanlensError(f"no text in its prompts has the tags {', '.join(tags)}: check them")

    def span(self, part: Part, step: int) -> np.ndarray:
        """The positions of the part's text in the step's prompt. Where it can, it uses those of the last step."""
        span = self._span(part, len(self.prompts) - 1)
        ours, last = (self.prompts[index].ids[: span.max(initial=0) + 1] for index in (step, -1))
        return span if len(span) and np.array_equal(ours, last) else self._span(part, step)

    def spans(self, prompt: StepPrompt) -> list[np.ndarray]:
        """Each part's positions in a step's prompt and reply. A token on the border of two is the later part's.

        The reply's tokens take the parts that they will be, so that later steps share the work on them.
        """
        step = prompt.labels["step"]
        tokens = np.r_[prompt.ids, prompt.reply_ids]
        last = self.prompts[-1].ids
        shared = np.argmin(np.r_[tokens[: len(last)] == last[: len(tokens)], False])
        owners = np.full(len(tokens), -1)
        for number, part in enumerate(self.parts):
            span = self.span(part, step if part.step <= step else len(self.prompts) - 1)
            owners[span if part.step <= step else span[span < shared]] = number
        return [np.flatnonzero(owners == number) for number in range(len(self.parts))]

    def dropped(self, part: Part, step: int, stand_in: str = "") -> StepPrompt:
        prompt = self.prompts[step]
        kept = without(self.episode.with_messages(prompt.messages), [part], stand_in)
        return prompt.with_context(filter(None, kept), () if part.index < 0 else None)

    def filled(self, part: Part, step: int, filler: np.ndarray) -> StepPrompt:
        """The control: neutral tokens in the place of the part's, so that every other token keeps its position."""
        ids = self.prompts[step].ids.copy()
        span = self.span(part, step)
        ids[span] = np.resize(filler, len(span))
        return self.prompts[step].with_ids(ids)

    def _find(self, part: Part, step: int) -> np.ndarray:
        return self.prompts[step].positions_changed_in(self.dropped(part, step, _STAND_IN))
