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


def wilson(hits: float, count: int) -> tuple[float, float, float]:
    """A share with its 95% interval, which unlike a bootstrap's is not empty at 0 or 1."""
    share, z2 = hits / count, special.ndtri(0.975) ** 2 / count
    centre, half = share + z2 / 2, np.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    return share, max(0.0, float((centre - half) / (1 + z2))), min(1.0, float((centre + half) / (1 + z2)))


def mean_of_tasks(means: np.ndarray, seed: int) -> tuple[float, float, float]:
    """The mean of one value a task, with its interval."""
    if not len(means):
        return np.nan, np.nan, np.nan
    return ratio_of_sums(means, np.ones(len(means)), np.arange(len(means)), seed)


def rate_of_tasks(rates: np.ndarray, seed: int) -> tuple[float, float, float]:
    """As `mean_of_tasks`, by Wilson's method where each task is all success or all failure."""
    return (
        wilson(rates.sum(), len(rates)) if len(rates) and np.isin(rates, (0, 1)).all() else mean_of_tasks(rates, seed)
    )


def sign_flip(differences: np.ndarray, seed: int, flips: int = 10_000) -> float:
    """The two-sided p-value of a paired permutation test. It is exact where there are few enough patterns."""
    if not len(differences):
        return np.nan
    moving = differences[differences != 0]
    exact = 2 ** len(moving) <= flips
    if exact:
        bits = np.arange(2 ** len(moving))[:, None] >> np.arange(len(moving)) & 1
    else:
        bits = np.random.default_rng(seed).integers(0, 2, (flips, len(moving)), dtype=np.int8)
    extreme = int((np.abs((2 * bits - 1) @ moving) >= abs(moving.sum()) - 1e-12 * np.abs(moving).sum()).sum())
    return extreme / len(bits) if exact else (extreme + 1) / (flips + 1)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value, from the two counts of discordant pairs."""
    return min(1.0, 2 * float(special.bdtr(min(gained, lost), gained + lost, 0.5)))


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's correction. A NaN is no test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return corrected


def paired_shares(gained: int, lost: int, pairs: int) -> tuple[float, float]:
    """Bonett and Price's 95% interval for a difference of paired shares. It has width even if all pairs agree."""
    up, down = (gained + 1) / (pairs + 2), (lost + 1) / (pairs + 2)
    half = special.ndtri(0.975) * np.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return max(-1.0, float(up - down - half)), min(1.0, float(up - down + half))


def cohens_d(a: np.ndarray, b: np.ndarray, seed: int) -> tuple[float, float, float]:
    """The difference of means over the pooled standard deviation, with an interval that resamples pairs."""

    def statistic(counts: np.ndarray) -> np.ndarray:
        size = counts.sum(axis=1)
        squares = sum(counts @ np.square(x - x.mean()) - np.square(counts @ (x - x.mean())) / size for x in (a, b))
        return counts @ (a - b) / size / np.sqrt(np.where(squares > 1e-12, squares, 0) / (2 * size - 2))

    return Resamples(len(a), seed).estimate(statistic)


def detectable(pairs: int, power: float = 0.8) -> float:
    """The effect, in standard deviations of the differences, that a paired t-test at 5% finds with this power."""
    if pairs < 2:
        return np.nan
    return float(special.nctdtrinc(pairs - 1, 1 - power, special.stdtrit(pairs - 1, 0.975)) / np.sqrt(pairs))
