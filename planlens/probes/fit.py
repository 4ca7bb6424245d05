"""Fitting a probe, with its layer, τ and calibration chosen out of fold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from planlens.activations.cache import Activations
from planlens.layers import Layer
from planlens.probes.dataset import Dataset, group_column
from planlens.probes.learners import Learner, check_kind
from planlens.probes.probe import Probe
from planlens.probes.thresholds import BEST_F1, Calibration, Tau, fit_tau, resolve_tau


@dataclass(frozen=True)
class Method:
    kind: str
    alpha: float
    scale: bool
    tau: Tau

    @classmethod
    def of(cls, data: Dataset, kind: str, alpha: float, scale: bool, tau: Tau) -> "Method":
        check_kind(kind, alpha)
        method = cls(kind, alpha, scale, resolve_tau(tau, data.labels, kind))
        if method.tau != BEST_F1:  # fail now, and not after the sweep
            for train, _ in data.splits():
                fit_tau(method.tau, data.labels[train])
        return method

    def learner(self, data: Dataset, layer: Layer) -> Learner:
        return Learner(data.states(layer), self.alpha, self.scale)

    def targets(self, data: Dataset, train: np.ndarray) -> np.ndarray:
        """What to fit for every row: the labels, or their classes by the τ of the rows `train`."""
        return data.labels if self.kind == "ridge" else data.labels > fit_tau(self.tau, data.labels[train])

    def choose(self, labels: np.ndarray, values: dict[Layer, np.ndarray]) -> tuple[Layer, float, Calibration]:
        """The best layer by out-of-fold `values` for these labels, with its τ and calibration."""
        if self.kind == "ridge":
            layer = min(values, key=lambda layer: np.square(values[layer] - labels).sum())
        else:
            active = labels > fit_tau(self.tau, labels)
            layer = max(values, key=lambda layer: roc_auc_score(active, values[layer]))
        tau = fit_tau(self.tau, labels, values[layer])
        return layer, tau, Calibration.fit(self.kind, values[layer], labels, tau)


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
    alpha: float = 1.0,
    scale: bool = False,
    folds: int = 5,
    protocol: str = "grouped",
    seed: int = 0,
) -> Probe:
    """A probe at the best of `layers` by cross-validation. The arguments are those of `evaluate_probe`."""
    data = Dataset.of(activations, labels, layers, folds, protocol, seed)
    method, everything = Method.of(data, kind, alpha, scale, tau), np.arange(len(data.labels))

    def values(layer: Layer) -> np.ndarray:
        learner = method.learner(data, layer)
        return out_of_fold(
            data,
            everything,
            lambda train, test: learner.predict(kind, train, test, method.targets(data, train)[train, None]),
        )[:, 0]

    return final_probe(data, method, {layer: values(layer) for layer in data.layers}, seed)


def final_probe(data: Dataset, method: Method, values: dict[Layer, np.ndarray], seed: int) -> Probe:
    """Fit on every row, given each layer's out-of-fold values."""
    layer, tau, calibration = method.choose(data.labels, values)
    everything, unit = np.arange(len(data.labels)), group_column(data.rows)
    weights, biases = method.learner(data, layer).fit(
        method.kind, everything, method.targets(data, everything)[:, None]
    )
    training = {
        "alpha": method.alpha,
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
