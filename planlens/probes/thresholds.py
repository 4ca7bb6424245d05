"""From labels to two classes by τ, and from a probe's values to probabilities."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.special import expit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from planlens.errors import PlanlensError

Tau = float | str | Callable[[np.ndarray], float] | None
BEST_F1 = "best_f1"


def resolve_tau(tau: Tau, labels: np.ndarray, kind: str) -> Tau:
    """Check a rule. Labels of two values need none, and for others the top fifth is active by default."""
    if tau is None:
        values = np.unique(labels)
        return float(values.mean()) if len(values) == 2 else "quantile:0.8"
    if tau == BEST_F1 and kind != "ridge":
        raise PlanlensError(f"a {kind} probe needs its classes before it is fitted, so tau cannot be {BEST_F1}")
    if callable(tau) or isinstance(tau, Real) or re.fullmatch(rf"median|{BEST_F1}|quantile:0?\.\d+", str(tau)):
        return tau
    raise PlanlensError(f"cannot use tau={tau!r}: give a number, median, quantile:0.8, {BEST_F1} or a function")


def fit_tau(tau: Tau, labels: np.ndarray, values: np.ndarray | None = None) -> float:
    """τ from training labels and, for `best_f1`, a probe's out-of-fold values for them."""
    if tau == BEST_F1:
        assert values is not None
        # From the median up: F1 is trivially best where nearly every row is active.
        candidates = np.quantile(labels, np.linspace(0.5, 0.95, 19))
        found = max(candidates, key=lambda t: f1_score(labels > t, values > t, zero_division=0))
    elif isinstance(tau, str):
        found = np.quantile(labels, 0.5 if tau == "median" else float(tau.partition(":")[2]))
    else:
        found = tau(labels) if callable(tau) else tau
    active = labels > found
    if active.all() or not active.any():
        raise PlanlensError(
            f"τ = {found:.3g} leaves one class only in a training set, whose labels run from {labels.min():.3g} to "
            f"{labels.max():.3g}. Its scale depends on the model: try tau='quantile:0.8' or 'median', or add episodes"
        )
    return float(found)


@dataclass(frozen=True, eq=False)
class Calibration:
    """A value's log-odds of being active, and the points of an isotonic curve over values."""

    slope: float
    intercept: float
    curve: np.ndarray

    @classmethod
    def fit(cls, kind: str, values: np.ndarray, labels: np.ndarray, tau: float) -> "Calibration":
        """From out-of-fold `values`."""
        active, spread = labels > tau, max(float(values.std()), 1e-300)
        slope, intercept = 1.0, 0.0
        if kind == "ridge":  # even odds at τ, and as unsure as the probe's errors are large
            error = max(float(np.sqrt(np.mean((values - labels) ** 2))), 1e-6 * float(labels.std()))
            slope = np.pi / np.sqrt(3) / error
            intercept = -slope * tau
        elif kind == "mean_difference":  # even odds midway between the class means
            platt = LogisticRegression(fit_intercept=False).fit(values[:, None] / spread, active)
            slope = max(float(platt.coef_[0, 0]), 1e-3) / spread
        return cls(float(slope), float(intercept), isotonic_curve(values, active))

    def log_odds(self, values: np.ndarray) -> np.ndarray:
        return self.slope * values + self.intercept

    def probability(self, values: np.ndarray, isotonic: bool = False) -> np.ndarray:
        return np.interp(values, *self.curve) if isotonic else expit(self.log_odds(values))


def isotonic_curve(values: np.ndarray, active: np.ndarray) -> np.ndarray:
    fitted = IsotonicRegression(y_min=0, y_max=1).fit(values, active.astype(float))
    return np.array([fitted.X_thresholds_, fitted.y_thresholds_])
