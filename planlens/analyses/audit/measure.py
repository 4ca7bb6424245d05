"""Running an audit: the estimate for every part, and exact checks of the parts that it ranks highest."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from planlens.analyses.audit.case import Case
from planlens.analyses.audit.results import Audit
from planlens.episodes.io import read_episodes
from planlens.episodes.plans import PlanChoice, place_plan
from planlens.errors import PlanlensError, warn
from planlens.layers import Layer
from planlens.models.base import Model
from planlens.models.engine.jobs import Reading
from planlens.models.load import load_model
from planlens.pairing import cosine_distance
from planlens.progress import token_bar
from planlens.prompts.tree import Tree

EXACT = ["distance", "delta_logprob", "control_distance", "control_delta_logprob"]


def audit(
    model: Any,
    episodes: Any,
    *,
    check: int | str = 3,
    tags: Any = (),
    layers: Any = None,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    limit: int | None = None,
    keep_reasoning: bool = False,
    progress: bool = True,
) -> Audit:
    """Measure how much each later step needs each part of an episode's context.

    One pass estimates every part from the attention that it gets. Then the parts that rank highest are dropped, and
    replaced by neutral text of the same length, to see exactly what the state and the recorded action lose.

    Args:
        check: How many parts to check exactly at each step: 0 for the estimate alone, or `"all"`.
        tags: Audit the text with these tags, in place of the system prompt, tools, task, plan, thoughts, actions and
            observations.
        progress: Also say the cost before starting. The other arguments are those of `replay`.
    """
    model = load_model(model, lazy=True)
    tags = re.findall(r"[^,\s]+", tags) if isinstance(tags, str) else list(tags)
    resolved = model.layers("resid", layers)
    cases, notes = prepare_cases(model, episodes, check, tags, plan, guard_after, limit, keep_reasoning)
    if progress:
        print(describe_cost(cases, check), file=sys.stderr)
    tables = [_pairs(case) for case in cases]
    if check != "all" or model.ready().takes_masks():
        _estimate(model, cases, tables, progress)
    if check:
        _check(model, cases, tables, check, resolved, progress)
    parts = [
        (case.episode.id, number, part.kind, part.step, len(case.span(part, part.step)), part.text(case.episode))
        for case in cases
        for number, part in enumerate(case.parts)
    ]
    return Audit(
        pd.DataFrame(parts, columns=["episode", "part", "kind", "first_step", "tokens", "text"]),
        pd.concat(tables, ignore_index=True),
        notes,
        model.provenance() | {"layers": resolved, "check": check, "tags": tags, "keep_reasoning": keep_reasoning},
        [case.episode.with_messages(case.episode.messages[: case.episode.steps[case.steps - 1] + 1]) for case in cases],
        model.template,
    )


def prepare_cases(
    model: Model,
    episodes: Any,
    check: int | str,
    tags: list[str],
    plan: PlanChoice,
    guard_after: int | None,
    limit: int | None,
    keep_reasoning: bool,
) -> tuple[list[Case], list[str]]:
    if not (check == "all" or (isinstance(check, int) and check >= 0)):
        raise PlanlensError(f'check is a number of parts for each step, or "all", not {check!r}')
    cases, notes = [], []
    for episode in read_episodes(episodes)[:limit]:
        try:
            cases.append(Case(model, place_plan(episode, plan, guard_after), tags, keep_reasoning))
        except PlanlensError as error:
            notes.append(f"episode {episode.id!r} was left out: {error}")
    if not cases:
        raise PlanlensError(notes[0] if notes else "limit must be at least 1")
    if absent := {*tags} - {part.kind for case in cases for part in case.parts}:
        raise PlanlensError(f"no text in these prompts has the tag {min(absent)!r}: check it, or leave it out")
    if count := sum(case.left_out for case in cases):
        notes.append(f"{count} steps beyond the model's window of {model.window} tokens were left out")
    if count := sum(case.unseen for case in cases):
        notes.append(
            f"the chat template drops {count} parts: keep reasoning with keep_reasoning=True or --keep-reasoning"
        )
    for note in notes:
        warn(note)
    return cases, notes


def describe_cost(cases: Sequence[Case], check: int | str) -> str:
    whole = sum(
        2 * (case.size - case.span(part, part.step).stop) + len(case.span(part, part.step))
        for case in cases
        for part in case.parts
    )
    one_pass = sum(case.size for case in cases)
    said = f"{sum(len(case.parts) for case in cases)} parts of {len(cases)} episodes."
    said += f" The estimate takes about {one_pass:,} tokens."
    if check:
        said += f" Checking every part takes about {whole:,} more."
    if check not in (0, "all"):
        said += f" The top {check} of each step take a part of that."
    return said


def _pairs(case: Case) -> pd.DataFrame:
    lines = [
        (case.episode.id, step, number, part.kind, step - part.step + 1, len(case.span(part, step)))
        for step in range(case.steps)
        for number, part in enumerate(case.parts)
        if part.step <= step and len(case.span(part, step))
    ]
    table = pd.DataFrame(lines, columns=["episode", "step", "part", "kind", "age", "tokens"])
    return table.assign(**dict.fromkeys(["state_attention", "action_attention", *EXACT], np.nan))


def _estimate(model: Model, cases: Sequence[Case], tables: Sequence[pd.DataFrame], progress: bool) -> None:
    if not model.ready().takes_masks():
        raise PlanlensError(
            f'the attention of {model.name} cannot be read: measure every part exactly with check="all" (--check all)'
        )
    trees = [Tree([prompt for step in range(case.steps) for prompt in case.labelled(step)]) for case in cases]
    # Early layers attend broadly, whatever matters, and the last ones add nothing to the ranking.
    first, stop = model.n_layers // 3, math.ceil(0.75 * model.n_layers)
    reading = Reading([("heads", layer) for layer in range(stop)], 1 + max(len(case.parts) for case in cases))
    with token_bar(sum(map(len, trees)), "estimate", progress) as bar:
        for table, readout in zip(tables, model.read(trees, reading, bar.update), strict=True):
            shares = readout.extras["attention"][:, first:].mean(axis=(1, 2))
            for row, name in enumerate(("state_attention", "action_attention")):
                table[name] = shares[2 * table["step"] + row, table["part"] + 1]


def _check(
    model: Model,
    cases: Sequence[Case],
    tables: Sequence[pd.DataFrame],
    check: int | str,
    layers: list[Layer],
    progress: bool,
) -> None:
    """A part that is checked at one step is checked at the steps before it too, which lie on the way."""
    chosen, trees = [], []
    for case, table in zip(cases, tables, strict=True):
        top = table
        if check != "all":
            top = table.sort_values("action_attention", ascending=False).groupby("step").head(check)
        rows = table[table["step"] <= table["part"].map(top.groupby("part")["step"].max())]
        pairs = [(case.parts[part], step) for part, step in rows[["part", "step"]].to_numpy()]
        changed = [make(*pair) for pair in pairs for make in (case.dropped, case.filled)]
        trees.append(Tree([*map(case.prompt, range(case.steps)), *changed]))
        chosen.append(rows)
    with token_bar(sum(map(len, trees)), "checks", progress) as bar:
        readouts = model.run(trees, "resid", layers, bar.update)
        for case, table, rows, readout in zip(cases, tables, chosen, readouts, strict=True):
            logprobs, steps = readout.total_logprobs, rows["step"].to_numpy()
            for first, prefix in [(case.steps, ""), (case.steps + 1, "control_")]:
                distances = cosine_distance(readout.states[steps], readout.states[first::2])
                table.loc[rows.index, f"{prefix}distance"] = distances.mean(axis=1)
                table.loc[rows.index, f"{prefix}delta_logprob"] = logprobs[first::2] - logprobs[steps]
