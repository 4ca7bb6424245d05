"""Nested cross-validation of one layer: values for every fold, and for the folds inside each training set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from planlens.layers import Layer
from planlens.probes import baselines
from planlens.probes.dataset import Dataset, step_column
from planlens.probes.fit import Method, out_of_fold
from planlens.probes.learners import Learner


@dataclass
class LayerValues:
    """One layer's predictions. Column 0 is the probe's, and the others are `Questions`'."""

    outer: np.ndarray  # for every row, from the other folds
    inner: list[np.ndarray]  # for each fold, its training rows from their own folds
    shuffled: np.ndarray | None  # [row, shuffle]
    alphas: list[float]  # the probe's penalty in each fold
    by_alpha: dict[float, np.ndarray]  # the probe's outer values under each penalty


class Questions:
    """What else ridge is asked to read from the state: what each control leaves over, and the step itself."""

    def __init__(self, data: Dataset) -> None:
        self.asked: dict[str, tuple[np.ndarray, baselines.Baseline]] = {}
        self._known: dict[bytes, np.ndarray] = {}
        self._rows = np.arange(len(data.labels))
        for name, control in [("r2_within_step", baselines.clock(data)), ("r2_controlled", baselines.controls(data))]:
            if control is not None:
                self.asked[name] = data.labels, control
        if (column := step_column(data.rows)) is not None:
            steps = data.rows[column].to_numpy(float)
            self.asked["r2_of_step"] = steps, lambda train, test: np.full(len(test), steps[train].mean())
        self.truth = np.array([truth for truth, _ in self.asked.values()]).reshape(-1, len(self._rows)).T

    def given(self, train: np.ndarray) -> np.ndarray:
        """What the controls fitted on `train` say of every row, as [row, question]."""
        key = train.tobytes()
        if key not in self._known:
            said = [control(train, self._rows) for _, control in self.asked.values()]
            self._known[key] = np.array(said).reshape(-1, len(self._rows)).T
        return self._known[key]


def gather(data: Dataset, predict: Callable[[int, np.ndarray, np.ndarray], Any]) -> np.ndarray:
    """`predict(fold, train, test)` for each fold, in the rows' order."""
    return out_of_fold(data, np.arange(len(data.labels)), lambda train, test: predict(data.folds[test[0]], train, test))


def layer_values(data: Dataset, method: Method, layer: Layer, questions: Questions, sources: np.ndarray) -> LayerValues:
    """For each fold and column, the values under the penalty that does best inside that fold."""
    learner, width = method.learner(data, layer), 1 + len(questions.asked)
    tried = {alpha: _values(data, method, learner, alpha, questions, sources) for alpha in method.alphas}
    outer, inner, alphas = np.empty((len(data.labels), width + sources.shape[1])), [], []
    for fold, (train, test) in enumerate(data.splits()):
        inside = {alpha: values[1][fold] for alpha, values in tried.items()}
        errors = [np.square(values[:, 1:] - questions.truth[train]).sum(axis=0) for values in inside.values()]
        alphas.append(method.best(data.labels[train], {alpha: values[:, 0] for alpha, values in inside.items()}))
        best = [alphas[-1], *(method.alphas[index] for index in np.argmin(errors, axis=0))]
        inner.append(np.column_stack([inside[alpha][:, column] for column, alpha in enumerate(best)]))
        outer[test] = tried[alphas[-1]][0][test]
        outer[test, :width] = np.column_stack([tried[alpha][0][test, column] for column, alpha in enumerate(best)])
    shuffled = outer[:, width:] if sources.shape[1] else None
    return LayerValues(outer[:, :width], inner, shuffled, alphas, {a: v[0][:, 0].copy() for a, v in tried.items()})


def _values(
    data: Dataset, method: Method, learner: Learner, alpha: float, questions: Questions, sources: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The outer and the inner values under one penalty."""
    everything = np.arange(len(data.labels))
    done: dict[bytes, np.ndarray] = {}

    def predict(train: np.ndarray, test: np.ndarray, targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """The probe's value, then the questions' answers, then the values under shuffled labels."""
        given = questions.given(train)
        own, left = targets[np.c_[train, sources[train]]], (questions.truth - given)[train]
        if method.kind == "ridge":  # one solve serves every column, and both inner folds that share its rows
            if (key := train.tobytes()) not in done:
                rest = np.setdiff1d(everything, train)
                done[key] = np.empty((len(everything), left.shape[1] + own.shape[1]))
                done[key][rest] = learner.predict("ridge", alpha, train, rest, np.c_[left, own])
            answers, values = np.split(done[key][test], [left.shape[1]], axis=1)
        else:
            values = learner.predict(method.kind, alpha, train, test, own)
            answers = learner.predict("ridge", alpha, train, test, left) if questions.asked else given[test]
        return np.c_[values[:, 0], given[test] + answers, values[:, 1:]]

    def inner(within: np.ndarray) -> np.ndarray:
        targets = method.targets(data, within)
        return out_of_fold(data, within, lambda train, test: predict(train, test, targets, sources[:, :0]))

    outer = gather(data, lambda fold, train, test: predict(train, test, method.targets(data, train), sources))
    return outer, [inner(train) for train, _ in data.splits()]
