"""Fitting a probe, with its layer, τ and calibration chosen out of fold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from sklearn.metrics import roc_auc_score

from planlens.layers import Layer
from planlens.probes.dataset import Dataset, group_column
from planlens.probes.learners import Alpha, Learner, penalties
from planlens.probes.probe import Probe
from planlens.probes.thresholds import BEST_F1, Calibration, Tau, fit_tau, resolve_tau
from planlens.storage.activations import Activations

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Method:
    kind: str
    alphas: tuple[float, ...]
    scale: bool
    tau: Tau

    @classmethod
    def of(cls, data: Dataset, kind: str, alpha: Alpha, scale: bool, tau: Tau) -> "Method":
        method = cls(kind, penalties(kind, alpha), scale, resolve_tau(tau, data.labels, kind))
        if method.tau != BEST_F1:  # fail now, and not after the sweep
            for train, _ in data.splits():
                fit_tau(method.tau, data.labels[train])
        return method

    def learner(self, data: Dataset, layer: Layer) -> Learner:
        return Learner(data.states(layer), self.scale)

    def targets(self, data: Dataset, train: np.ndarray) -> np.ndarray:
        """What to fit for every row: the labels, or their classes by the τ of the rows `train`."""
        return data.labels if self.kind == "ridge" else data.labels > fit_tau(self.tau, data.labels[train])

    def best(self, labels: np.ndarray, values: dict[Choice, np.ndarray]) -> Choice:
        """The choice whose out-of-fold `values` fit these labels best."""
        if self.kind == "ridge":
            return min(values, key=lambda choice: np.square(values[choice] - labels).sum())
        active = labels > fit_tau(self.tau, labels)
        return max(values, key=lambda choice: roc_auc_score(active, values[choice]))

    def choose(self, labels: np.ndarray, values: dict[Choice, np.ndarray]) -> tuple[Choice, float, Calibration]:
        """The best choice, with its τ and calibration."""
        choice = self.best(labels, values)
        tau = fit_tau(self.tau, labels, values[choice])
        return choice, tau, Calibration.fit(self.kind, values[choice], labels, tau)


def out_of_fold(data: Dataset, within: np.ndarray, predict: Callable[[np.ndarray, np.ndarray], Any]) -> np.ndarray:
    """`predict(train, test)` for each fold of the rows `within`, in their order."""
    splits = data.splits(within)
    values = np.concatenate([predict(train, test) for train, test in splits])
    return values[np.argsort(np.concatenate([test for _, test in splits]))]


def fit_probe(
    activations: Activations,
    labels: Any,
    *,
    kind: str = "ridge",
    layers: Any = None,
    tau: Tau = None,
    alpha: Alpha = 1.0,
    scale: bool = False,
    folds: int = 5,
    protocol: str = "grouped",
    seed: int = 0,
) -> Probe:
    """A probe at the best of `layers` by cross-validation. The arguments are those of `evaluate_probe`."""
    data = Dataset.of(activations, labels, layers, folds, protocol, seed)
    method, everything = Method.of(data, kind, alpha, scale, tau), np.arange(len(data.labels))

    def fitted(learner: Learner, alpha: float) -> np.ndarray:
        def predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
            return learner.predict(kind, alpha, train, test, method.targets(data, train)[train, None])[:, 0]

        return out_of_fold(data, everything, predict)

    learners = ((layer, method.learner(data, layer)) for layer in data.layers)
    values = {(layer, penalty): fitted(learner, penalty) for layer, learner in learners for penalty in method.alphas}
    return final_probe(data, method, values, seed)


def final_probe(data: Dataset, method: Method, values: dict[tuple[Layer, float], np.ndarray], seed: int) -> Probe:
    """Fit on every row, given the out-of-fold values of each layer and penalty."""
    (layer, alpha), tau, calibration = method.choose(data.labels, values)
    everything, unit = np.arange(len(data.labels)), group_column(data.rows)
    targets = method.targets(data, everything)[:, None]
    weights, biases = method.learner(data, layer).fit(method.kind, alpha, everything, targets)
    training = {
        "alpha": alpha,
        "alphas": list(method.alphas),
        "scale": method.scale,
        "tau": tau if callable(method.tau) else method.tau,
        "protocol": data.protocol,
        "seed": seed,
        "rows": len(everything),
        "positive_share": float((data.labels > tau).mean()),
        "grouped_by": unit,
        "groups": sorted(data.rows[unit].astype(str).unique()) if unit else [],
        "marks": data.marks(layer),
        "mapped_from": None,
    }
    source = data.activations
    return Probe(
        method.kind, layer, source.site, weights[0], float(biases[0]), tau, source.provenance, training, calibration
    )
