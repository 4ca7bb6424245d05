"""Fitting a probe of three classes or more: a value for each class, and their softmax."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from planlens.layers import Layer
from planlens.probes.dataset import Dataset
from planlens.probes.learners import Learner

Candidate = tuple[Layer, float]  # a layer and a penalty


@dataclass(frozen=True, eq=False)
class ClassLearner:
    """Fits one layer's states to classes numbered from 0.

    `ridge` fits each class's indicator, `logistic` is multinomial, and `mean_difference` takes the nearest mean.
    """

    learner: Learner
    kind: str
    count: int

    def fit(self, alpha: float, train: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Weights as [class, width] and biases, for the states as they are. `classes` are those of `train`."""
        if self.kind == "ridge":
            return self.learner.fit("ridge", alpha, train, np.eye(self.count)[classes])
        scaler = StandardScaler(with_std=self.learner.scale).fit(self.learner.states[train])
        x = scaler.transform(self.learner.states[train])
        present = np.unique(classes)
        weights = np.zeros((self.count, x.shape[1]))
        biases = np.full(self.count, -np.inf)  # an inner fold or a shuffle can lack a class
        if self.kind == "mean_difference" or len(present) == 1:
            weights[present] = [x[classes == number].mean(axis=0) for number in present]
            biases[present] = -np.square(weights[present]).sum(axis=1) / 2
        else:
            model = LogisticRegression(C=1 / alpha, max_iter=2000).fit(x, classes)
            biases[present] = 0
            fitted = present[-len(model.coef_) :]  # of two classes, scikit-learn keeps the second's weights only
            weights[fitted] = model.coef_
            biases[fitted] = model.intercept_
        weights = weights / scaler.scale_ if self.learner.scale else weights
        return weights, biases - weights @ scaler.mean_

    def predict(self, alpha: float, train: np.ndarray, test: np.ndarray, labellings: np.ndarray) -> np.ndarray:
        """Values as [row, labelling, class], given classes as [row of `train`, labelling]."""
        if self.kind == "ridge":  # one solve serves every labelling
            indicators = np.eye(self.count)[labellings].reshape(len(train), -1)
            return self.learner.predict("ridge", alpha, train, test, indicators).reshape(len(test), -1, self.count)
        fits = [self.fit(alpha, train, classes) for classes in labellings.T]
        return np.stack([self.learner.states[test] @ weights.T + biases for weights, biases in fits], axis=1)


def numbers_of(data: Dataset) -> np.ndarray:
    return data.labels.astype(int)


def choose(kind: str, classes: np.ndarray, values: dict[Candidate, np.ndarray]) -> tuple[Candidate, float]:
    """The candidate whose out-of-fold values have the least log loss, and the slope of its softmax."""
    slopes = {candidate: _slope(kind, classes, found) for candidate, found in values.items()}
    best = min(values, key=lambda candidate: _log_loss(classes, slopes[candidate] * values[candidate]))
    return best, slopes[best]


def _slope(kind: str, classes: np.ndarray, values: np.ndarray) -> float:
    """What turns values into log-probabilities. Those of logistic regression are so already."""
    if kind == "logistic":
        return 1.0
    spread = float(values[np.isfinite(values)].std()) or 1.0
    found = minimize_scalar(lambda power: _log_loss(classes, np.exp(power) / spread * values), bounds=(-4, 3))
    return float(np.exp(found.x) / spread)


def _log_loss(classes: np.ndarray, logits: np.ndarray) -> float:
    of_the_truth = softmax(logits, axis=1)[np.arange(len(classes)), classes]
    return float(-np.log(np.maximum(of_the_truth, 1e-300)).mean())
