"""Intervals that resample whole groups of episodes."""

import numpy as np
from scipy import special

RESAMPLES = 2000


def resample_counts(groups: int, seed: int, resamples: int = RESAMPLES) -> np.ndarray:
    """How often each group is drawn in each bootstrap resample, as `[resample, group]`."""
    return np.random.default_rng(seed).multinomial(groups, np.full(groups, 1 / groups), size=resamples)


def interval(samples: np.ndarray, groups: int) -> tuple[float, float]:
    """A 95% interval from the resamples in which the statistic exists.

    Plain percentiles are too narrow with few groups, so they are widened as Student's t is against the normal.
    """
    finite = samples[np.isfinite(samples)]
    if groups < 2 or not len(finite):
        return np.nan, np.nan
    tail = special.ndtr(np.sqrt(groups / (groups - 1)) * special.stdtrit(groups - 1, 0.025))
    low, high = np.quantile(finite, [tail, 1 - tail])
    return float(low), float(high)


def ratio_of_sums(top: np.ndarray, bottom: np.ndarray, groups: np.ndarray, seed: int) -> tuple[float, float, float]:
    """`sum(top) / sum(bottom)` with its interval, which one group alone cannot give."""
    codes = np.unique(groups, return_inverse=True)[1]
    tops, bottoms = np.bincount(codes, top), np.bincount(codes, bottom)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(tops.sum() / bottoms.sum())
        counts = resample_counts(len(tops), seed)
        return value, *interval((counts @ tops) / (counts @ bottoms), len(tops))
