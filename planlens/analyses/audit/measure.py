"""Running an audit: the estimate for every part, and exact checks of the parts that it ranks highest."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from einops import rearrange, reduce

from planlens.analyses.audit.case import Case
from planlens.analyses.audit.results import Audit
from planlens.analyses.resuming import key_of, resumable
from planlens.conditions.controls import FILLER
from planlens.episodes.io import Source
from planlens.episodes.plans import PlanChoice
from planlens.errors import PlanlensError, warn
from planlens.files import PathLike, guarding_inputs
from planlens.layers import Layer, Layers
from planlens.models.base import Model
from planlens.models.load import ModelLike, load_model
from planlens.pairing import cosine_distance
from planlens.primitives.attention import attention
from planlens.primitives.measurement import Measurement
from planlens.primitives.step_prompts import step_prompts
from planlens.prompts.step import StepPrompt
from planlens.storage.folder import Folder

EXACT = ["distance", "delta_logprob", "control_distance", "control_delta_logprob"]


@guarding_inputs()
def audit(
    model: ModelLike,
    episodes: Source,
    *,
    check: int | str = 3,
    tags: str | Iterable[str] = (),
    layers: Layers = None,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    limit: int | None = None,
    keep_reasoning: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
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
    folder = Folder(out, Audit._kind, overwrite).check()
    model = load_model(model, lazy=True)
    layers = model.layers("resid", layers)
    tags = re.findall(r"[^,\s]+", tags) if isinstance(tags, str) else list(tags)
    options = {"plan": plan, "guard_after": guard_after, "limit": limit, "keep_reasoning": keep_reasoning}
    cases, notes = prepare_cases(model, episodes, check, tags, **options)
    if progress:
        print(describe_cost(list(cases.values()), check), file=sys.stderr)
    if check != "all" and not model.ready().takes_masks():
        raise PlanlensError(
            f'the attention of {model.name} cannot be read: measure every part exactly with check="all" (--check all)'
        )

    def measure(names: list[str]) -> pd.DataFrame:
        table = pd.concat([_pairs(cases[name]) for name in names], ignore_index=True)
        shows_tokens = progress and len(cases) == 1
        if model.takes_masks():
            _estimate(model, cases, table, shows_tokens)
        if check:
            _check(model, cases, table, check, layers, shows_tokens)
        return table

    settings = {"check": check, "tags": tags}
    provenance = model.provenance() | settings | {"layers": layers, "keep_reasoning": keep_reasoning}
    provenance["settings"] = settings
    steps = resumable(
        folder, provenance, {name: key_of(case.prompts) for name, case in cases.items()}, measure, progress
    )
    parts = [
        (name, number, part.kind, part.step, len(case.span(part, part.step)), part.text(case.episode))
        for name, case in cases.items()
        for number, part in enumerate(case.parts)
    ]
    table = pd.DataFrame(parts, columns=["episode", "part", "kind", "first_step", "tokens", "text"])
    return Audit(table, steps, notes, provenance, [p for case in cases.values() for p in case.prompts], model)._write(
        folder
    )


def prepare_cases(
    model: Model, episodes: Source, check: int | str, tags: list[str], **options: Any
) -> tuple[dict[str, Case], list[str]]:
    """Each episode that can be audited, by its id, and the notes. The options are those of `step_prompts`."""
    if not (check == "all" or (isinstance(check, int) and check >= 0)):
        raise PlanlensError(f'check is a number of parts for each step, or "all", not {check!r}')
    prompts = step_prompts(model, episodes, through="action", fit_window=True, **options)
    cases = {}
    faults = []
    for name, steps in prompts.by_episode().items():
        try:
            cases[name] = Case(steps, tags)
        except PlanlensError as error:
            faults.append(f"episode {name!r} was left out: {error}")
    if not cases:
        raise PlanlensError(faults[0])
    if absent := {*tags} - {part.kind for case in cases.values() for part in case.parts}:
        raise PlanlensError(f"no text in these prompts has the tag {min(absent)!r}: check it, or leave it out")
    for fault in faults:
        warn(fault)
    return cases, prompts.notes + faults


def describe_cost(cases: Sequence[Case], check: int | str) -> str:
    sizes = [len(case.prompts[-1].ids) + len(case.prompts[-1].reply_ids) for case in cases]
    spans = [(size, case.span(part, part.step)) for case, size in zip(cases, sizes, strict=True) for part in case.parts]
    whole = sum(2 * (size - 1 - int(span[-1])) + len(span) for size, span in spans)
    said = f"{sum(len(case.parts) for case in cases)} parts of {len(cases)} episodes."
    said += f" The estimate takes about {sum(sizes):,} tokens."
    if check:
        said += f" Checking every part takes about {whole:,} more."
    if check not in (0, "all"):
        said += f" The top {check} of each step take a part of that."
    return said


def _pairs(case: Case) -> pd.DataFrame:
    lines = [
        (case.episode.id, step, number, part.kind, step - part.step + 1, len(case.span(part, step)))
        for step in range(len(case.prompts))
        for number, part in enumerate(case.parts)
        if part.step <= step and len(case.span(part, step))
    ]
    table = pd.DataFrame(lines, columns=["episode", "step", "part", "kind", "age", "tokens"])
    return table.assign(**dict.fromkeys(["state_attention", "action_attention", *EXACT], np.nan))


def _estimate(model: Model, cases: dict[str, Case], table: pd.DataFrame, progress: bool) -> None:
    """Fill in the attention to each part, from the prompt's last token and from the tokens that write the action."""
    steps = {(name, p.labels["step"]): p for name in table["episode"].unique() for p in cases[name].prompts}
    columns = ("state_attention", "action_attention")
    prompts = [prompt.with_labels(column=column) for column in columns for prompt in steps.values()]

    def read(prompt: StepPrompt) -> np.ndarray:
        writing = prompt.positions("action") - 1
        return writing if prompt.labels["column"] == "action_attention" and len(writing) else prompt.positions("last")

    # Early layers attend broadly, whatever matters, and the last ones add nothing to the ranking.
    layers = range(model.n_layers // 3, math.ceil(0.75 * model.n_layers))
    found = attention(
        model, prompts, lambda p: cases[p.labels["episode"]].spans(p), layers=layers, read=read, progress=progress
    )
    shares = reduce(found.values, "(column step) layer head part -> column step part", "mean", column=len(columns))
    rows = pd.MultiIndex.from_tuples(steps).get_indexer(pd.MultiIndex.from_frame(table[["episode", "step"]]))
    for column, values in zip(columns, shares, strict=True):
        table[column] = values[rows, table["part"]]


def _check(
    model: Model, cases: dict[str, Case], table: pd.DataFrame, check: int | str, layers: list[Layer], progress: bool
) -> None:
    """Fill in the exact columns. A part that is checked at a step is checked at those before, which lie on the way."""
    ranked = table.sort_values("action_attention", ascending=False).groupby(["episode", "step"])
    is_top = ranked.cumcount() < (len(table) if check == "all" else check)
    last_step = table["step"].where(is_top).groupby([table["episode"], table["part"]]).transform("max")
    rows = table[table["step"] <= last_step]
    filler = model.template.encode_raw(" " + " ".join(FILLER), start=False)
    prompts = []
    for name, step, number in rows[["episode", "step", "part"]].to_numpy():
        case = cases[name]
        part = case.parts[number]
        prompts += [case.prompts[step], case.dropped(part, step), case.filled(part, step, filler)]
    measured = Measurement(model, prompts, layers=layers, score="action").run(progress)
    whole, *changed = rearrange(measured.states.values, "(row run) layer width -> run row layer width", run=3)
    logprob, *logprobs = rearrange(measured.scores["logprob"].to_numpy(), "(row run) -> run row", run=3)
    for prefix, states, other in zip(("", "control_"), changed, logprobs, strict=True):
        table.loc[rows.index, f"{prefix}distance"] = cosine_distance(whole, states).mean(axis=1)
        table.loc[rows.index, f"{prefix}delta_logprob"] = other - logprob
