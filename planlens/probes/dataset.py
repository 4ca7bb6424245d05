"""States and labels, checked, matched and put into folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold

from planlens.errors import PlanlensError
from planlens.hashing import digest
from planlens.layers import Layer, pick_layers
from planlens.storage.activations import Activations, as_array, column

PROTOCOLS = ("grouped", "paper")


@dataclass(frozen=True, eq=False)
class Dataset:
    activations: Activations
    kept: np.ndarray  # which of its rows are used
    rows: pd.DataFrame
    labels: np.ndarray
    groups: np.ndarray  # a number for each task, or episode where tasks are not known
    folds: np.ndarray
    layers: list[Layer]
    protocol: str

    @classmethod
    def of(cls, activations: Any, labels: Any, layers: Any, folds: int, protocol: str, seed: int) -> "Dataset":
        if not isinstance(activations, Activations):
            raise PlanlensError("give Activations: run.activations(), capture(…), or Activations(your_array, rows)")
        if protocol not in PROTOCOLS:
            raise PlanlensError(f"unknown protocol {protocol!r}: use {' or '.join(PROTOCOLS)}")
        if not isinstance(folds, int) or folds < 3:
            raise PlanlensError("folds must be at least 3, so that choices can be made inside each training set")
        rows = activations.rows
        values = _labels(rows, labels)
        early = (
            rows["offset"].lt(1).to_numpy() if "offset" in rows and protocol != "paper" else np.zeros(len(rows), bool)
        )
        kept = np.flatnonzero(~early)
        rows, values = rows.iloc[kept].reset_index(drop=True), values[kept]
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise PlanlensError(
                f"{len(bad)} labels are missing, NaN or infinite, the first for {_name(rows, kept, bad[0])}: "
                "give every row a label, or select the rows that have one"
            )
        if len(np.unique(values)) < 2:
            raise PlanlensError("the labels have one class only, so there is nothing to tell apart: add other rows")
        picked = pick_layers(layers, activations.layers)
        for layer in picked:
            finite = np.isfinite(activations.at(layer)).reshape(len(activations), -1).all(axis=1)[kept]
            if not finite.all():
                raise PlanlensError(
                    f"layer {layer} holds NaN or infinity, first in {_name(rows, kept, finite.argmin())}: "
                    "capture it again in float32, or select the other rows"
                )
        unit = group_column(rows)
        groups = pd.factorize(rows[unit], use_na_sentinel=False)[0] if unit else np.arange(len(rows))
        if groups.max() + 1 < folds:
            what = {"task_id": "tasks", "task": "tasks", "episode": "episodes", None: "rows"}[unit]
            raise PlanlensError(
                f"{groups.max() + 1} {what} are too few for {folds} folds: add episodes, or lower folds"
            )
        if protocol == "paper":
            splits = KFold(folds, shuffle=True, random_state=seed).split(values)
        else:
            splits = GroupKFold(folds, shuffle=True, random_state=seed).split(values, groups=groups)
        assigned = np.empty(len(rows), int)
        for fold, (_, test) in enumerate(splits):
            assigned[test] = fold
        return cls(activations, kept, rows, values, groups, assigned, picked, protocol)

    def states(self, layer: Layer) -> np.ndarray:
        return self.activations.at(layer)[self.kept].reshape(len(self.kept), -1).astype(np.float64)

    def marks(self, layer: Layer) -> list[str]:
        """A short digest of each row's state, by which a row is known again."""
        return [digest(state.tobytes())[:12] for state in self.states(layer)]

    def splits(self, within: np.ndarray | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
        """Training and test rows for each fold. Inside a training set, its other folds serve again."""
        rows = np.arange(len(self.labels)) if within is None else within
        folds = self.folds[rows]
        return [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]

    def shuffles(self, count: int, seed: int) -> np.ndarray:
        """Indices, as [row, shuffle], that give each row another's label.

        A group takes the labels of another whole group, from a random starting point. So labels stay as
        alike within episodes as they were, and lose their tie to both the state and the step.
        The paper's protocol shuffles single rows.
        """
        rng, size = np.random.default_rng(seed), len(self.labels)
        if self.protocol == "paper":
            return rng.permuted(np.tile(np.arange(size), (count, 1)), axis=1).T
        order, sizes = np.argsort(self.groups, kind="stable"), np.bincount(self.groups)
        starts, place = np.cumsum(sizes) - sizes, np.empty(size, int)
        place[order] = np.arange(size) - np.repeat(starts, sizes)
        donors = rng.permuted(np.tile(np.arange(len(sizes)), (count, 1)), axis=1)
        turns = rng.integers(sizes[donors])[:, self.groups]
        donors = donors[:, self.groups]
        return order[starts[donors] + (place + turns) % sizes[donors]].T


def group_column(rows: pd.DataFrame) -> str | None:
    return next((name for name in ("task_id", "task", "episode") if name in rows and rows[name].notna().all()), None)


def step_column(rows: pd.DataFrame) -> str | None:
    return next((name for name in ("offset", "step") if name in rows and rows[name].notna().all()), None)


def _labels(rows: pd.DataFrame, labels: Any) -> np.ndarray:
    if isinstance(labels, str):
        labels = column(rows, labels)
    elif isinstance(labels, pd.DataFrame):
        labels = _from_signal(rows, labels)
    elif isinstance(labels, pd.Series) and len(labels) == len(rows) and not labels.index.equals(rows.index):
        raise PlanlensError(
            "the labels' index is not that of the rows: put them in the rows' order and give .to_numpy()"
        )
    try:
        values = np.asarray(as_array(labels) if hasattr(labels, "detach") else labels, dtype=np.float64)
    except (TypeError, ValueError):
        raise PlanlensError(
            "labels must be numbers, or True and False: for text, give a test such as x == 'a'"
        ) from None
    if values.shape != (len(rows),):
        raise PlanlensError(f"the labels have shape {values.shape} and there are {len(rows)} rows: give one for each")
    return values


def _from_signal(rows: pd.DataFrame, signal: pd.DataFrame) -> np.ndarray:
    """Each row's distance in a table like `run.signal`, averaged over its layers."""
    if "condition" in signal and signal["condition"].nunique() > 1:
        raise PlanlensError("""the labels hold several conditions: give one, as signal.query("condition == 'strip'")""")
    keys = ["episode", "step"]
    for name in keys:
        column(rows, name)
    means = (
        column(signal, "distance").groupby([column(signal, name) for name in keys]).agg(lambda d: d.mean(skipna=False))
    )
    return means.reindex(pd.MultiIndex.from_frame(rows[keys])).to_numpy()


def _name(rows: pd.DataFrame, kept: np.ndarray, index: Any) -> str:
    labels = [f"{name} {rows[name][index]}" for name in ("episode", "step") if name in rows]
    return f"row {kept[index]}" + (f" ({', '.join(labels)})" if labels else "")
