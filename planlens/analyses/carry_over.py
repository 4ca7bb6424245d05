"""Carry-over: what a plan leaves behind in later tokens, once it can no longer be attended to."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from planlens import stats
from planlens.analyses.steps import Selection, Step
from planlens.conditions import ORIGINAL
from planlens.episodes.episode import GUARD, PLAN, Episode
from planlens.episodes.plans import PlanChoice
from planlens.models.base import Model
from planlens.models.engine.jobs import Reading
from planlens.models.load import load_model
from planlens.pairing import cosine_distance
from planlens.prompts.marks import Change, Mark
from planlens.prompts.tree import Prompt, Tree

_TEXTS = {ORIGINAL: "plan", "filler": "filler", "swap": "swap"}
_RUNS = ("visible", "late", "always", "deleted")
_DISTANCES = {"late": (0, 1), "always": (0, 2), "gap": (1, 2), "deleted": (1, 3)}
_OBSERVATION = "\0observation"  # a tag that no user has


@dataclass(frozen=True, repr=False)
class CarryOver:
    """What `carry_over` gives. `steps` has a row for each step, `text` in the plan's place, and `span` hidden.

    Its distances are means over the layers: `late` and `always` from the run with the span in view, `gap` between those
    two, and `deleted` between `late` and the run with the text deleted. `logprob_*` is the recorded action's in each
    run.
    """

    steps: pd.DataFrame
    provenance: dict[str, Any]

    def __repr__(self) -> str:
        return f"CarryOver({self.steps['episode'].nunique()} episodes)\n" + "\n".join(self.verdicts)

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """Each measure's mean with its 95% interval over tasks, by span, text and offset."""
        lines = [
            (*keys, measure, *self._mean(rows[measure], rows), rows["episode"].nunique())
            for keys, rows in self.steps.groupby(["span", "text", "offset"], sort=False)
            for measure in (*_DISTANCES, *(f"logprob_{run}" for run in _RUNS))
        ]
        return pd.DataFrame(lines, columns=["span", "text", "offset", "measure", "mean", "low", "high", "episodes"])

    @functools.cached_property
    def behaviour(self) -> pd.DataFrame:
        """Whether the recorded action follows the hidden plan rather than a swapped one, in nats, from +2 on.

        `follows` is the plan's advantage over the swap when hidden late, less that when hidden always, which only their
        lengths can cause. `in_view` is the advantage with both in view. `p_holm` corrects a sign-flip test for all
        rows.
        """
        keys, lines = ["span", "offset", "task_id", "episode"], []
        plan, swap = (
            self.steps[self.steps["text"] == text].set_index(keys).filter(like="logprob") for text in ("plan", "swap")
        )
        gains = (plan - swap).dropna().reset_index().query("offset >= 2")
        gains = gains.sort_values("span", ascending=False, kind="stable")
        for (span, offset), rows in gains.groupby(["span", "offset"], sort=False):
            means = rows.groupby("task_id")[["logprob_visible", "logprob_late", "logprob_always"]].mean()
            follows, seed = (means["logprob_late"] - means["logprob_always"]).to_numpy(), self.provenance["seed"]
            test = (*stats.mean_of_tasks(follows, seed), stats.sign_flip(follows, seed))
            lines.append((span, offset, len(means), means["logprob_visible"].mean(), *test))
        table = pd.DataFrame(lines, columns=["span", "offset", "tasks", "in_view", "follows", "low", "high", "p"])
        table["p_holm"] = stats.holm(table["p"].to_numpy(float))
        return table.assign(carries=(table["p_holm"] < 0.05) & (table["follows"] > 0))

    @property
    def verdicts(self) -> list[str]:
        """What the behaviour allows one to claim, in words."""
        said = []
        for span, rows in self.behaviour.groupby("span", sort=False):
            offsets = ", ".join(f"+{offset}" for offset in rows["offset"][rows["carries"]])
            said.append(
                f"With the {span} hidden, behaviour follows the plan rather than a swapped one at {offsets}."
                if offsets
                else f"With the {span} hidden, behaviour is not shown to follow the plan rather than a swapped one."
            )
        return said or ["No episode has a second step after its plan, so nothing can be claimed."]

    def _mean(self, values: pd.Series, rows: pd.DataFrame) -> tuple[float, float, float]:
        known = values.notna().to_numpy()
        if not known.any():
            return np.nan, np.nan, np.nan
        tasks = rows["task_id"].to_numpy()[known]
        return stats.ratio_of_sums(values.to_numpy()[known], np.ones(len(tasks)), tasks, self.provenance["seed"])


def carry_over(
    model: Any,
    episodes: Any,
    *,
    layers: Any = None,
    max_offset: int | None = 5,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    limit: int | None = None,
    keep_reasoning: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> CarryOver:
    """At each step after the plan, compare three runs, for the plan, for filler and for a swapped plan.

    The text is in view; or hidden `late`, from the first token of the observation before the step; or hidden `always`,
    from every token after it. Positions are kept. That is done for the text alone and, where there is a guard,
    for the whole exchange. The other arguments are those of `replay`.
    """
    model = load_model(model, lazy=True)
    resolved = model.layers("resid", layers)
    selection = Selection(plan, guard_after, max_offset, limit, keep_reasoning, seed, progress)
    found = selection.steps(model, episodes, ["filler", "swap", "strip"], scored=True)
    trees, labels = [], []
    for steps in found:
        cases = [case for step in steps for case in _cases(model, step)]
        trees.append(Tree([prompt for _, prompts in cases for prompt in prompts]))
        labels += [line for line, _ in cases]
    columns = []
    for readout in selection.read(model, trees, Reading([("resid", x) for x in resolved]), "carry-over"):
        states = readout.states.reshape(-1, len(_RUNS), *readout.states.shape[1:])
        distances = [cosine_distance(states[:, a], states[:, b]).mean(axis=1) for a, b in _DISTANCES.values()]
        columns.append(np.c_[np.array(distances).T, readout.total_logprobs.reshape(-1, len(_RUNS))])
    measured = pd.DataFrame(np.concatenate(columns), columns=[*_DISTANCES, *(f"logprob_{run}" for run in _RUNS)])
    return CarryOver(pd.DataFrame(labels).join(measured), model.provenance() | {"layers": resolved, "seed": seed})


def _cases(model: Model, step: Step) -> list[tuple[dict[str, Any], list[Prompt]]]:
    """For each text and span, its labels and a prompt for each of `_RUNS`."""
    cases = []
    for condition, text in _TEXTS.items():
        episode, prompt = step.variants[condition], step.prompts[condition]
        own, guard = (step.positions(model, episode, tag) for tag in (PLAN, GUARD))
        spans = {"plan": own}
        if len(guard):
            both = np.union1d(own, guard)
            spans["exchange"] = np.arange(both[0], both[-1] + 1) if len(episode.pieces(PLAN)) == 1 else both
        observed = step.positions(model, _with_observation_tagged(episode, step.labels["step"]), _OBSERVATION)
        for name, span in spans.items() if len(own) else ():
            later, hide = np.setdiff1d(np.arange(span[0], len(prompt.ids)), span), Change("hide", span)
            late = later[later >= observed.min(initial=prompt.read[0])]
            hidden = [replace(prompt, marks=(Mark(hide, positions),)) for positions in (late, later)]
            cases.append((step.labels | {"span": name, "text": text}, [prompt, *hidden, step.prompts["strip"]]))
    return cases


def _with_observation_tagged(episode: Episode, step: int) -> Episode:
    """Tag the turns between the step and the assistant's turn before it."""
    messages, index = list(episode.messages), episode.steps[step] - 1
    while index >= 0 and messages[index].role != "assistant":
        messages[index] = replace(messages[index], tags=(*messages[index].tags, _OBSERVATION))
        index -= 1
    return episode.with_messages(messages)
