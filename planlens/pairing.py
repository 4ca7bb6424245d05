"""Paired differences between two sets of states, and summaries of the distances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from planlens.errors import PlanlensError, warn
from planlens.layers import Layer, layer_order, listed, pick_layers
from planlens.stats import ratio_of_sums
from planlens.storage.activations import Activations, column

By = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class PairedDiff:
    """`distances` has a line for each row and layer. `vectors` holds the differences, a − b."""

    distances: pd.DataFrame
    vectors: Activations

    def __repr__(self) -> str:
        return f"PairedDiff({len(self.vectors)} pairs, mean distance {self.distances['distance'].mean():.3g})"


def paired_diff(a: Activations, b: Activations, on: By = None) -> PairedDiff:
    """Distances (1 − cosine) and difference vectors between the matching rows of `a` and `b`.

    Rows match on the columns `on`: by default `episode` and `step`, or else `row`.
    """
    if (a.site, a.layers, a.values.shape[2:]) != (b.site, b.layers, b.values.shape[2:]):
        raise PlanlensError(f"{a!r} and {b!r} differ in site, layers or width: select the same from both")
    for key in ("model", "weights", "precision", "read"):
        if key in a.provenance and key in b.provenance and a.provenance[key] != b.provenance[key]:
            warn(f"these states differ in their {key}, and the distances include that difference")
            break
    ours, theirs = match_rows(a, b, on)
    x, y, rows = a.values[ours], b.values[theirs], a.rows.iloc[ours]
    if "condition" in rows and "condition" in b.rows:
        rows = rows.assign(condition=b.rows["condition"].to_numpy()[theirs])
    table = by_layer(rows, a.layers, cosine_distance(x, y))
    return PairedDiff(table, Activations(x - y, rows, a.layers, a.site, a.provenance))


def match_rows(a: Activations, b: Activations, on: By, quiet: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the rows that pair up, on each side."""
    shared = {*a.rows} & {*b.rows}
    keys = _names(on) or next((k for k in (["episode", "step"], ["row"]) if {*k} <= shared), [])
    if not keys:
        raise PlanlensError("say which columns pair the rows, with on=")
    left, right = (pd.MultiIndex.from_arrays([column(x.rows, key) for key in keys]) for x in (a, b))
    if not (left.is_unique and right.is_unique):
        raise PlanlensError(f"several rows have the same {' and '.join(keys)}: select fewer, or add to on=")
    partners = right.get_indexer(left)
    found = partners >= 0
    if not found.any():
        raise PlanlensError(f"no rows have the same {' and '.join(keys)} on both sides: check on=")
    if (alone := len(a) + len(b) - 2 * int(found.sum())) and not quiet:
        warn(f"{alone} rows have no partner on the other side and were left out")
    return np.flatnonzero(found), partners[found]


def cosine_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """1 − cos for each `[row, layer]`, in float64, as half the squared gap between unit vectors.

    That form keeps its digits when the distance is tiny.
    """
    distances = np.empty(a.shape[:2])
    for row in range(len(a)):
        x, y = (side[row].reshape(a.shape[1], -1).astype(np.float64) for side in (a, b))
        norms = np.linalg.norm([x, y], axis=-1, keepdims=True)
        if not (np.isfinite(norms).all() and norms.all()):
            raise PlanlensError(f"pair {row} holds a state that is zero, NaN or infinite, and has no cosine")
        distances[row] = 0.5 * np.square(x / norms[0] - y / norms[1]).sum(axis=-1)
    return distances


def by_layer(rows: pd.DataFrame, layers: Sequence[Layer], distances: np.ndarray) -> pd.DataFrame:
    """`[row, layer]` distances as a long table."""
    table = rows.iloc[np.repeat(np.arange(len(rows)), len(layers))].reset_index(drop=True)
    kind = int if all(isinstance(layer, int) for layer in layers) else object
    return table.assign(layer=np.tile(np.array(layers, dtype=kind), len(rows)), distance=distances.ravel())


def decay(signal: Any, *, layers: Any = None, by: By = None, value: str = "distance", seed: int = 0) -> pd.DataFrame:
    """The mean signal at each offset, with a 95% interval and the number of episodes.

    `signal` is a run or a table like `run.signal`. Each episode's value is its mean over `layers`, by
    default all that were read. `by` names columns or episode fields to split on. The interval resamples
    whole episodes, those of one task together.
    """
    return _means(_table(signal, by, layers, value), [*_names(by), "condition", "offset"], value, seed)


def layer_sweep(signal: Any, *, offset: int = 1, by: By = None, seed: int = 0) -> pd.DataFrame:
    """The mean signal at one offset in each layer, with a 95% interval. See `decay`."""
    table = _table(signal, by, None, "distance")
    table = table[table["offset"] == offset]
    if table.empty:
        raise PlanlensError(f"no episode has a step at offset {offset}: choose another")
    return _means(table, [*_names(by), "condition", "layer"], "distance", seed)


def decay_factor(signal: Any, *, layers: Any = None, by: By = None, seed: int = 0) -> pd.DataFrame:
    """Mean signal at +1 over mean signal at +2, in the episodes that have both. See `decay`."""
    keys, lines = [*_names(by), "condition"], []
    table = _table(signal, by, layers, "distance")
    for labels, part in _parts(table[table["offset"].isin([1, 2])], keys):
        means = part.groupby(["task_id", "episode", "offset"])["distance"].mean().unstack()
        both = means.reindex(columns=[1, 2]).dropna()
        if len(both):
            tasks = both.index.get_level_values("task_id").to_numpy()
            lines.append((*labels, *ratio_of_sums(both[1].to_numpy(), both[2].to_numpy(), tasks, seed), len(both)))
    return pd.DataFrame(lines, columns=[*keys, "factor", "low", "high", "episodes"])


def _names(by: By) -> list[str]:
    return [] if by is None else [by] if isinstance(by, str) else list(by)


def _table(signal: Any, by: By, layers: Any, value: str) -> pd.DataFrame:
    """The checked table behind a run, a paired diff or a DataFrame, with the fields that `by` names."""
    table = getattr(signal, "distances", signal)
    if hasattr(type(signal), "signal"):  # a run
        table = signal.signal if value == "distance" else signal.behaviour
        fields = signal.episodes.set_index("episode")
        table = table.assign(**{n: table["episode"].map(column(fields, n)) for n in _names(by) if n not in table})
    if not isinstance(table, pd.DataFrame):
        raise PlanlensError(f"give a run or a table like run.signal, not a {type(signal).__name__}")
    for name in ("episode", "offset", value, *_names(by)):
        column(table, name)
    if table[value].isna().any() or table["offset"].isna().any():
        raise PlanlensError(f"the columns offset and {value} hold NaN: drop those rows, or give each a plan")
    table = table.assign(condition=table.get("condition", "difference"), task_id=table.get("task_id", table["episode"]))
    if "layer" in table and table["layer"].dtype.kind not in "iu":  # a CSV gives "5" beside "embed"
        names = table["layer"].unique()
        table = table.assign(layer=table["layer"].map(dict(zip(names, listed(names), strict=True))).astype(object))
    if layers is not None:
        held = sorted(listed(column(table, "layer").unique()), key=layer_order)
        table = table[table["layer"].isin(pick_layers(layers, held))]
    return table


def _parts(table: pd.DataFrame, keys: list[str]) -> Iterator[tuple[tuple[Any, ...], pd.DataFrame]]:
    return iter(table.groupby(keys, sort=False, dropna=False, observed=True))


def _means(table: pd.DataFrame, keys: list[str], value: str, seed: int) -> pd.DataFrame:
    lines = []
    for labels, part in _parts(table, keys[:-1]):
        order = layer_order if keys[-1] == "layer" else float
        for (place,), rows in sorted(_parts(part, keys[-1:]), key=lambda item: order(item[0][0])):
            means = rows.groupby(["task_id", "episode"])[value].mean()
            tasks = means.index.get_level_values("task_id").to_numpy()
            lines.append(
                (*labels, place, *ratio_of_sums(means.to_numpy(), np.ones(len(means)), tasks, seed), len(means))
            )
    return pd.DataFrame(lines, columns=[*keys, "mean", "low", "high", "episodes"])
