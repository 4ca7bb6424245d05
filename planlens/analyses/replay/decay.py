"""Summaries of a replay's distances: by offset, by layer, and the decay factor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from planlens.errors import PlanlensError
from planlens.layers import Layers, layer_order, listed, pick_layers
from planlens.pairing import By, column_names
from planlens.stats import UNBOUNDED, Bounds, ratio_of_sums
from planlens.storage.activations import column


def decay(signal: Any, *, layers: Layers = None, by: By = None, value: str = "distance", seed: int = 0) -> pd.DataFrame:
    """The mean signal at each offset, with a 95% interval and the number of episodes.

    `signal` is a run or a table like `run.signal`. Each episode's value is its mean over `layers`, by
    default all that were read. `by` names columns or episode fields to split on. The interval is over
    tasks: the episodes of one task count together. Where there is no interval, `withheld` says why.
    """
    return _means(_table(signal, by, layers, value), [*column_names(by), "condition", "offset"], value, seed)


def layer_sweep(signal: Any, *, offset: int = 1, by: By = None, seed: int = 0) -> pd.DataFrame:
    """The mean signal at one offset in each layer, with a 95% interval. See `decay`."""
    table = _table(signal, by, None, "distance")
    table = table[table["offset"] == offset]
    if table.empty:
        raise PlanlensError(f"no episode has a step at offset {offset}: choose another")
    return _means(table, [*column_names(by), "condition", "layer"], "distance", seed)


def decay_factor(signal: Any, *, layers: Layers = None, by: By = None, seed: int = 0) -> pd.DataFrame:
    """Mean signal at +1 over mean signal at +2, in the episodes that have both. See `decay`."""
    keys, lines = [*column_names(by), "condition"], []
    table = _table(signal, by, layers, "distance")
    for labels, part in _parts(table[table["offset"].isin([1, 2])], keys):
        means = part.groupby(["task_id", "episode", "offset"])["distance"].mean().unstack()
        both = means.reindex(columns=[1, 2]).dropna()
        if len(both):
            tasks = both.index.get_level_values("task_id").to_numpy()
            factor = ratio_of_sums(both[1].to_numpy(), both[2].to_numpy(), tasks, seed)
            factor = factor.within(_bounds(table, "distance"))
            lines.append((*labels, *factor, len(both), factor.withheld))
    return pd.DataFrame(lines, columns=[*keys, "factor", "low", "high", "episodes", "withheld"])


def _table(signal: Any, by: By, layers: Layers, value: str) -> pd.DataFrame:
    """The checked table behind a run, a paired diff or a DataFrame, with the fields that `by` names."""
    table = getattr(signal, "distances", signal)
    if hasattr(type(signal), "signal"):  # a run
        table = signal.signal if value in ("distance", "euclidean", "relative") else signal.behaviour
        fields = signal.episodes.set_index("episode")
        table = table.assign(**{n: table["episode"].map(column(fields, n)) for n in column_names(by) if n not in table})
    if not isinstance(table, pd.DataFrame):
        raise PlanlensError(f"give a run or a table like run.signal, not a {type(signal).__name__}")
    for name in ("episode", "offset", value, *column_names(by)):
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
            mean = ratio_of_sums(means.to_numpy(), np.ones(len(means)), tasks, seed).within(_bounds(rows, value))
            lines.append((*labels, place, *mean, len(means), mean.withheld))
    return pd.DataFrame(lines, columns=[*keys, "mean", "low", "high", "episodes", "withheld"])


def _bounds(table: pd.DataFrame, value: str) -> Bounds:
    """A distance is not negative, unless the user's own table holds a difference under that name."""
    is_distance = value in ("distance", "kl") and (table[value] >= 0).all()
    return (0, np.inf) if is_distance else UNBOUNDED
