"""Which heads and MLPs write a signal, and a check of that by patching."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from planlens.analyses.steps import Selection, Step, labels_of
from planlens.conditions import ORIGINAL
from planlens.edits import directions
from planlens.episodes.episode import PLAN
from planlens.episodes.plans import PlanChoice
from planlens.errors import PlanlensError
from planlens.models.base import Model
from planlens.models.engine.jobs import Reading
from planlens.models.load import load_model
from planlens.prompts.marks import LABEL, Change, Mark
from planlens.prompts.tree import Prompt, Tree
from planlens.stats import ratio_of_sums

_STEP = ["episode", "step", "offset"]


@dataclass(frozen=True, repr=False)
class HeadAttribution:
    """What `attribute_heads` gives.

    `writes` has a row for each step and part: `embed`, and in each layer every `head`, the projection's `bias` and the
    `mlp`. A step's writes add up to its `total` in `steps`. A head's `attention` is its share on the plan.
    """

    writes: pd.DataFrame
    steps: pd.DataFrame
    layer: int
    provenance: dict[str, Any]

    def __repr__(self) -> str:
        top = f"top 3 {self.top()} with {self.top_share():.0%}"
        return f"HeadAttribution({len(self.steps)} steps, layer {self.layer}, {top})"

    @functools.cached_property
    def heads(self) -> pd.DataFrame:
        """Each head's means over the steps, with those that add most to the total first.

        `share` is its write, signed as the mean total is, over the sum of all heads' absolute writes.
        """
        rows = self.writes[self.writes["part"] == "head"]
        table = (
            rows.groupby(["layer", "head"], as_index=False)[["write", "attention"]]
            .mean()
            .astype({"layer": int, "head": int})
        )
        table["share"] = np.copysign(1, self.steps["total"].mean()) * table["write"] / table["write"].abs().sum()
        return table.sort_values("share", ascending=False, ignore_index=True)

    @property
    def reconstruction_error(self) -> float:
        """The largest relative gap between a state and the sum of its parts, as whole vectors."""
        return float(self.steps["reconstruction_error"].max())

    def top(self, k: int = 3) -> list[tuple[int, int]]:
        """The first `k` of `heads`, as (layer, head)."""
        return [(layer, head) for layer, head in self.heads[["layer", "head"]][:k].to_numpy().tolist()]

    def top_share(self, k: int = 3, layer: int | None = None) -> float:
        """The share of the top `k` among all heads, or among one layer's."""
        shares = self.heads["share"][(self.heads["layer"] == layer) | (layer is None)]
        if shares.empty:
            raise PlanlensError(f"layer {layer} was not read: choose one from 0 to {self.layer}")
        return float(shares.iloc[:k].sum() / shares.abs().sum())


def attribute_heads(
    model: Any,
    episodes: Any,
    *,
    layer: int | None = None,
    direction: Any = None,
    condition: Any = None,
    max_offset: int | None = None,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    limit: int | None = None,
    keep_reasoning: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> HeadAttribution:
    """Split the state at `layer`, at each step after the plan, into what each head and MLP wrote.

    With no `direction`, the difference between the episode and its `condition` (by default `strip`) is split, along
    itself. With a `direction` alone, the state is split along it; with both, the difference is.
    `layer` is by default the direction's own, or the last. The other arguments are those of `replay`.
    """
    model = load_model(model, lazy=True)
    layer, onto = _aim(model, direction, layer)
    paired = condition is not None or onto is None
    selection = Selection(plan, guard_after, max_offset, limit, keep_reasoning, seed, progress)
    found = selection.steps(model, episodes, [condition or "strip"])
    model.require_sum()
    spans = 2 if model.takes_masks() else 0  # the plan, and all else
    trees, shares = [], []
    for steps in found:
        ours = []
        for step in steps:
            prompt, in_plan = step.prompts[ORIGINAL], step.positions(model, step.variants[ORIGINAL], PLAN)
            ours.append(replace(prompt, marks=(Mark(LABEL, in_plan, 1),)) if spans else prompt)
            shares.append(len(in_plan) / len(prompt.ids))
        theirs = [_other(step) for step in steps if paired]
        trees.append(Tree(ours + theirs, [(i, i + len(ours)) for i in range(len(theirs))]))
    parts: dict[str, list[np.ndarray]] = {}
    readouts = selection.read(model, trees, Reading.of_writes(layer, onto, spans), "heads")
    for steps, readout in zip(found, readouts, strict=True):
        for name, values in readout.extras.items():
            a, b = values[: len(steps)].astype(float), values[len(steps) :]
            combine = {"attention": None, "error": np.maximum}.get(name, np.subtract)
            parts.setdefault(name, []).append(combine(a, b) if paired and combine else a)
    arrays, labels = {name: np.concatenate(values) for name, values in parts.items()}, labels_of(found)
    steps_table = labels.assign(
        total=arrays["total"], reconstruction_error=arrays["error"], plan_share_of_tokens=shares
    )
    return HeadAttribution(_long_table(labels, arrays, model.n_heads), steps_table, layer, model.provenance())


def patch_heads(
    model: Any,
    episodes: Any,
    heads: Any,
    *,
    layer: int | None = None,
    direction: Any = None,
    condition: Any = "strip",
    draws: int = 39,
    max_offset: int | None = None,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    limit: int | None = None,
    keep_reasoning: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Give the `condition` run the unchanged run's output of these heads, at the last token.

    The first row is for `heads`, and the others for `draws` sets of as many heads from the same layers. `recovered`
    is the share of the difference at `layer`, along `direction` or itself, that comes back. `p` is the chance that a
    random set does as well: use other episodes than those that chose the heads.
    """
    model = load_model(model, lazy=True)
    layer, onto = _aim(model, direction, layer)
    chosen = directions.heads_by_layer(model, heads)
    if max(chosen) > layer:
        raise PlanlensError(f"a head of layer {max(chosen)} cannot change layer {layer}: read a later layer")
    rng = np.random.default_rng(seed)
    selection = Selection(plan, guard_after, max_offset, limit, keep_reasoning, seed, progress)
    sets = [chosen, *({x: rng.permutation(mask) for x, mask in chosen.items()} for _ in range(draws))]
    found = selection.steps(model, episodes, [condition])
    sources = [Tree([step.prompts[ORIGINAL] for step in steps]) for steps in found]
    trees = []
    readouts = selection.read(model, sources, Reading([("heads", x) for x in chosen]), "heads")
    for steps, readout in zip(found, readouts, strict=True):
        values = {x: readout.states[:, i] for i, x in enumerate(chosen)}
        changes = [[Change("replace", values[x], ("heads", x), mask) for x, mask in some.items()] for some in sets]
        prompts: list[Prompt] = []
        for row, step in enumerate(steps):
            other = _other(step)
            prompts += [step.prompts[ORIGINAL], other]
            prompts += [replace(other, marks=tuple(Mark(c, other.read, row) for c in some)) for some in changes]
        trees.append(Tree(prompts))
    moved = []
    for readout in selection.read(model, trees, Reading([("resid", layer)]), "patching"):
        states = readout.states.astype(float).reshape(-1, 2 + len(sets), model.d_model)
        gaps = states - states[:, 1:2]
        along = (
            gaps[:, 0] / np.linalg.norm(gaps[:, 0], axis=1, keepdims=True).clip(1e-30) if onto is None else onto[None]
        )
        moved.append((gaps * along[:, None]).sum(-1))
    whole, _, *patched = np.concatenate(moved).T
    tasks = labels_of(found)["task_id"].to_numpy()
    table = pd.DataFrame(
        [ratio_of_sums(part, whole, tasks, seed) for part in patched], columns=["recovered", "low", "high"]
    )
    table.insert(0, "heads", [[(x, int(h)) for x, mask in some.items() for h in np.flatnonzero(mask)] for some in sets])
    table.insert(0, "set", ["given"] + ["random"] * draws)
    table.loc[0, "p"] = (table["recovered"] >= table["recovered"][0] - 1e-9).mean()
    return table


def _aim(model: Model, direction: Any, layer: int | None) -> tuple[int, np.ndarray | None]:
    if direction is None:
        return directions.block_layers(model, "resid", [model.n_layers - 1 if layer is None else layer])[-1], None
    layer, vector = directions.residual_vector(model, direction, layer)
    return layer, directions.unit(vector)


def _other(step: Step) -> Prompt:
    return next(prompt for name, prompt in step.prompts.items() if name != ORIGINAL)


def _long_table(labels: pd.DataFrame, arrays: dict[str, np.ndarray], heads: int) -> pd.DataFrame:
    rows, layers, _ = arrays["writes"].shape
    attention = np.full(arrays["writes"].shape, np.nan)
    if "attention" in arrays:
        attention[..., :heads] = arrays["attention"][..., 1]
    parts = pd.DataFrame({
        "part": ["embed", *(["head"] * heads + ["bias", "mlp"]) * layers],
        "layer": pd.array([None, *np.repeat(range(layers), heads + 2)], dtype="Int64"),
        "head": pd.array([None, *[*range(heads), None, None] * layers], dtype="Int64"),
    })  # fmt: skip
    return (
        labels[_STEP]
        .merge(parts, how="cross")
        .assign(
            write=np.c_[arrays["embed"], arrays["writes"].reshape(rows, -1)].ravel(),
            attention=np.c_[np.full(rows, np.nan), attention.reshape(rows, -1)].ravel(),
        )
    )
