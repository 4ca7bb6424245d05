"""The three kinds of probe, on scikit-learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from planlens.errors import PlanlensError

KINDS = ("ridge", "logistic", "mean_difference")
Alpha = float | Sequence[float]


@dataclass(frozen=True, eq=False)
class Learner:
    """Fits one layer's states. Targets are [row, target]: numbers for ridge, and otherwise True or False."""

    states: np.ndarray
    scale: bool

    def fit(self, kind: str, alpha: float, train: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Weights as [target, width] and biases, both for the states as they are, unscaled."""
        scaler = StandardScaler(with_std=self.scale).fit(self.states[train])
        x = scaler.transform(self.states[train])
        if kind == "ridge":
            ridge = Ridge(alpha).fit(x, targets)
            weights, biases = ridge.coef_.reshape(targets.shape[1], -1), ridge.intercept_
        else:
            fitted = [self._classifier(kind, alpha, x, classes) for classes in targets.T]
            weights, biases = (np.array(part) for part in zip(*fitted, strict=True))
        weights = weights / scaler.scale_ if self.scale else weights
        return weights, biases - weights @ scaler.mean_

    def predict(self, kind: str, alpha: float, train: np.ndarray, test: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if kind == "ridge" and not self.scale and len(train) < 2 * self.states.shape[1]:
            return self._ridge_by_kernel(alpha, train, test, targets)
        weights, biases = self.fit(kind, alpha, train, targets)
        return self.states[test] @ weights.T + biases

    @cached_property
    def _products(self) -> np.ndarray:
        centred = self.states - self.states.mean(axis=0)  # for precision only: each fit centres on its own rows
        return centred @ centred.T

    def _ridge_by_kernel(self, alpha: float, train: np.ndarray, test: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The same ridge, from dot products between rows that every fold and shuffle shares."""
        inner, outer = self._products[train][:, train], self._products[test][:, train]
        means = inner.mean(axis=0)
        for products in (inner, outer):
            products -= products.mean(axis=1, keepdims=True) + means - means.mean()
        centre = targets.mean(axis=0)
        return KernelRidge(alpha, kernel="precomputed").fit(inner, targets - centre).predict(outer) + centre

    def _classifier(self, kind: str, alpha: float, x: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, float]:
        if classes.all() or not classes.any():  # a shuffle can do this; real labels are checked before
            return np.zeros(x.shape[1]), 0.0
        if kind == "logistic":
            model = LogisticRegression(C=1 / alpha, max_iter=2000).fit(x, classes)
            return model.coef_[0], float(model.intercept_[0])
        positive, negative = x[classes].mean(axis=0), x[~classes].mean(axis=0)
        return positive - negative, float(-(positive - negative) @ (positive + negative) / 2)


def penalties(kind: str, alpha: Alpha) -> tuple[float, ...]:
    """Check a kind of probe, and give the penalties to choose among."""
    if kind not in KINDS:
        raise PlanlensError(f"unknown kind of probe {kind!r}: use {', '.join(KINDS)}")
    values = np.ravel(np.array(alpha))
    if not (len(values) and values.dtype.kind in "iuf" and (values > 0).all()):
        raise PlanlensError(f"alpha is the penalty: give a number above 0 or a list of them, not {alpha!r}")
    return tuple(dict.fromkeys(map(float, values)))
