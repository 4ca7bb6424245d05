"""Paired differences between two sets of states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from planlens.errors import PlanlensError, warn
from planlens.layers import Layer
from planlens.storage.activations import Activations, column

By = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class PairedDiff:
    """`distances` has a line for each row and layer. `vectors` holds the differences, a − b.

    `distance` is 1 − cosine, which hides a change of norm. `euclidean` is ‖a − b‖, and `relative` is ‖a − b‖ / ‖a‖.
    """

    distances: pd.DataFrame
    vectors: Activations

    def __repr__(self) -> str:
        return f"PairedDiff({len(self.vectors)} pairs, mean distance {self.distances['distance'].mean():.3g})"


def paired_diff(a: Activations, b: Activations, on: By = None) -> PairedDiff:
    """Distances (1 − cosine, Euclidean, relative to `a`) and difference vectors between matching rows of `a` and `b`.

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
    table = by_layer(rows, a.layers, all_distances(x, y))
    return PairedDiff(table, Activations(x - y, rows, a.layers, a.site, a.provenance))


def match_rows(a: Activations, b: Activations, on: By, quiet: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the rows that pair up, on each side."""
    shared = {*a.rows} & {*b.rows}
    keys = column_names(on) or next((k for k in (["episode", "step"], ["row"]) if {*k} <= shared), [])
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


def all_distances(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of `PairedDiff.distances`, for each `[row, layer]`, in float64."""
    cosine = cosine_distance(a, b)  # first, since it refuses a state whose norm is zero
    euclidean = np.empty(a.shape[:2])
    norms = np.empty(a.shape[:2])
    for row in range(len(a)):
        x, y = (side[row].reshape(a.shape[1], -1).astype(np.float64) for side in (a, b))
        euclidean[row] = np.linalg.norm(x - y, axis=-1)
        norms[row] = np.linalg.norm(x, axis=-1)
    return {"distance": cosine, "euclidean": euclidean, "relative": euclidean / norms}


def by_layer(rows: pd.DataFrame, layers: Sequence[Layer], measures: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """A long table, with a column for each `[row, layer]` array."""
    table = rows.iloc[np.repeat(np.arange(len(rows)), len(layers))].reset_index(drop=True)
    kind = int if all(isinstance(layer, int) for layer in layers) else object
    columns = {name: values.ravel() for name, values in measures.items()}
    return table.assign(layer=np.tile(np.array(layers, dtype=kind), len(rows)), **columns)


def column_names(by: By) -> list[str]:
    return [] if by is None else [by] if isinstance(by, str) else list(by)
