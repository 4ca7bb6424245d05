"""Intervals that resample whole groups of episodes."""

from collections.abc import Callable

import numpy as np
from scipy import special


class Resamples:
    """Bootstrap draws of groups. A statistic takes how often each group counts, as `[resample, group]`."""

    def __init__(self, groups: int, seed: int, resamples: int = 2000) -> None:
        draws = np.random.default_rng(seed).multinomial(groups, np.full(groups, 1 / groups), size=resamples)
        left_out = 1 - np.eye(groups) if groups <= resamples else np.ones((1, groups))  # no skew to speak of
        self._groups, self._resamples = groups, resamples
        self._counts = np.vstack([np.ones(groups), draws, left_out])

    def estimate(self, statistic: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float, float]:
        """The statistic and its 95% interval: BCa, widened for few groups as Student's t is against the normal."""
        with np.errstate(divide="ignore", invalid="ignore"):
            (value,), samples, jackknife = np.split(statistic(self._counts), [1, 1 + self._resamples])
        samples, jackknife = samples[np.isfinite(samples)], jackknife[np.isfinite(jackknife)]
        if not np.isfinite(value):
            return np.nan, np.nan, np.nan
        if self._groups < 2 or not len(samples):
            return float(value), np.nan, np.nan
        below = ((samples < value).sum() + (samples <= value).sum() + 1) / (2 * len(samples) + 2)
        influence = jackknife.mean() - jackknife if len(jackknife) else np.zeros(1)
        skew = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5) if (influence**3).any() else 0.0
        bias = special.ndtri(below)
        edge = np.sqrt(self._groups / (self._groups - 1)) * special.stdtrit(self._groups - 1, 0.975)
        ends = bias + np.array([-edge, edge])
        low, high = np.quantile(samples, special.ndtr(bias + ends / np.maximum(1 - skew * ends, 1e-6)))
        return float(value), float(low), float(high)


def ratio_of_sums(top: np.ndarray, bottom: np.ndarray, groups: np.ndarray, seed: int) -> tuple[float, float, float]:
    """`sum(top) / sum(bottom)` with its interval, which one group alone cannot give."""
    codes = np.unique(groups, return_inverse=True)[1]
    tops, bottoms = np.bincount(codes, top), np.bincount(codes, bottom)
    return Resamples(len(tops), seed).estimate(lambda counts: (counts @ tops) / (counts @ bottoms))
