"""The steps after the plan, under each condition, for the analyses that edit or split them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from planlens.analyses.replay.prepare import Recipe
from planlens.analyses.replay.replay import plan_work
from planlens.conditions import ORIGINAL, resolve_conditions
from planlens.episodes.episode import Episode
from planlens.episodes.plans import PlanChoice
from planlens.errors import PlanlensError
from planlens.models.base import Model
from planlens.models.engine.jobs import Reading, Readout
from planlens.progress import token_bar
from planlens.prompts.steps import span_finder
from planlens.prompts.template import Style
from planlens.prompts.tree import Prompt, Tree


@dataclass(frozen=True)
class Step:
    labels: dict[str, Any]  # episode, step, offset, task_id
    prompts: dict[str, Prompt]  # by condition, the original first
    variants: dict[str, Episode]
    style: Style

    def positions(self, model: Model, episode: Episode, tag: str) -> np.ndarray:
        """Where the text with that tag lies in this step's prompt."""
        messages = episode.messages[: episode.steps[self.labels["step"]]]
        return span_finder(model.template, messages, episode.tools, self.style)(tag)


@dataclass(frozen=True)
class Selection:
    """The arguments that choose episodes and steps."""

    plan: PlanChoice
    guard_after: int | None
    max_offset: int | None
    limit: int | None
    keep_reasoning: bool
    seed: int
    progress: bool

    def steps(self, model: Model, episodes: Any, conditions: Any, scored: bool = False) -> list[list[Step]]:
        """For each episode, its steps from +1 to `max_offset` that every condition changes."""
        if self.max_offset is not None and self.max_offset < 1:
            raise PlanlensError("max_offset must be at least 1, or None for every step")
        named = resolve_conditions(conditions)
        recipe = Recipe(named, self.plan, self.guard_after, "last", scored, self.keep_reasoning, False, self.seed)
        _, work = plan_work(model, episodes, recipe, "resid", None, self.limit, None, 0, self.progress)
        found = []
        for prepared in work.prepared:
            prompts, steps = list(prepared.tree.prompts()), []
            for (step, offset), rows in pd.DataFrame(prepared.rows).groupby(["step", "offset"]):
                if 1 <= offset <= (self.max_offset or offset) and {*rows["condition"]} == {ORIGINAL, *named}:
                    labels = {
                        "episode": prepared.id,
                        "step": step,
                        "offset": offset,
                        "task_id": prepared.fields["task_id"],
                    }
                    by_condition = {name: prompts[i] for name, i in zip(rows["condition"], rows["prompt"], strict=True)}
                    steps.append(Step(labels, by_condition, prepared.variants, prepared.style))
            if steps:
                found.append(steps)
        if not found:
            raise PlanlensError(f"no step after a plan is changed by all of {', '.join(named)}: see the warnings")
        return found

    def read(self, model: Model, trees: Sequence[Tree], reading: Reading, label: str) -> Iterator[Readout]:
        with token_bar(sum(map(len, trees)), label, self.progress) as bar:
            yield from model.read(trees, reading, bar.update)


def labels_of(episodes: Sequence[Sequence[Step]]) -> pd.DataFrame:
    return pd.DataFrame([step.labels for steps in episodes for step in steps])
