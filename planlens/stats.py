"""Intervals that resample whole groups of episodes."""

import numpy as np

RESAMPLES = 2000


def resample_counts(groups: int, seed: int, resamples: int = RESAMPLES) -> np.ndarray:
    """How often each group is drawn in each bootstrap resample, as `[resample, group]`."""
    return np.random.default_rng(seed).multinomial(groups, np.full(groups, 1 / groups), size=resamples)


def interval(samples: np.ndarray) -> tuple[float, float]:
    """The central 95% of the resamples in which the statistic exists."""
    finite = samples[np.isfinite(samples)]
    low, high = np.percentile(finite, [2.5, 97.5]) if len(finite) else (np.nan, np.nan)
    return float(low), float(high)


def ratio_of_sums(top: np.ndarray, bottom: np.ndarray, groups: np.ndarray, seed: int) -> tuple[float, float, float]:
    """`sum(top) / sum(bottom)` with its interval, which one group alone cannot give."""
    codes = np.unique(groups, return_inverse=True)[1]
    tops, bottoms = np.bincount(codes, top), np.bincount(codes, bottom)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(tops.sum() / bottoms.sum())
        if len(tops) < 2:
            return value, np.nan, np.nan
        counts = resample_counts(len(tops), seed)
        return value, *interval((counts @ tops) / (counts @ bottoms))
