"""Intervals over whole tasks, and paired tests. benchmarks/interval_coverage.py measures every interval here."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.stats, a slow import, only when it is used

Bounds = tuple[float, float]  # the least and the most that a statistic can be
UNBOUNDED = (-np.inf, np.inf)
LEAST_TASKS = 10  # for a score, such as an AUROC. A mean needs two.
_RESAMPLES = 2000
_ONE_TASK = "only one task has a value there"
_NO_SPREAD = "every task gives the same value, which does not show how much another could differ"


class Estimate(tuple[float, float, float]):
    """A value and the ends of its 95% interval. Where the ends are NaN, `withheld` says why."""

    withheld: str

    def __new__(cls, value: float, low: float = np.nan, high: float = np.nan, withheld: str = "") -> Self:
        estimate = super().__new__(cls, (float(value), float(low), float(high)))
        estimate.withheld = withheld
        return estimate

    def columns(self, name: str) -> dict[str, Any]:
        """As part of a table's line, with the value under `name`."""
        return dict(zip((name, "low", "high", "withheld"), (*self, self.withheld), strict=True))

    def within(self, bounds: Bounds) -> "Estimate":
        """With the interval cut to what the statistic can be."""
        low, high = np.clip(self[1:], *bounds)
        return Estimate(self[0], low, high, self.withheld)

    def __getnewargs__(self) -> tuple[float, ...]:  # for `copy`, which otherwise passes the tuple as one argument
        return tuple(self)


class Resamples:
    """Bootstrap draws of groups. A statistic takes how often each group counts, as `[resample, group]`."""

    def __init__(self, groups: int, seed: int, resamples: int = _RESAMPLES) -> None:
        blocks = min(groups, resamples)  # of more groups than that, the jackknife leaves out several at a time
        left_out = np.arange(groups) % blocks != np.arange(blocks)[:, None]
        self._groups = groups
        self._resamples = resamples
        self._counts = np.vstack([np.ones(groups), _draws(groups, seed, resamples), left_out])

    def estimate(self, statistic: Callable[[np.ndarray], np.ndarray], bounds: Bounds = UNBOUNDED) -> Estimate:
        """The statistic, with an interval that holds both the BCa interval and the jackknife's Student interval."""
        with np.errstate(divide="ignore", invalid="ignore"):
            (value,), samples, jackknife = np.split(statistic(self._counts), [1, 1 + self._resamples])
        if not np.isfinite(value):
            return Estimate(np.nan)
        if self._groups < LEAST_TASKS:
            return Estimate(value, withheld=f"this interval needs at least {LEAST_TASKS} tasks")
        if np.isfinite(samples).mean() < 0.99 or not np.isfinite(jackknife).all():
            return Estimate(value, withheld="too few tasks have the cases that this is measured on")
        if _is_constant(jackknife):
            return Estimate(value, withheld=_NO_SPREAD)
        ends = [*_bca(value, samples[np.isfinite(samples)], jackknife), *_student(value, jackknife, bounds)]
        return Estimate(value, min(ends), max(ends)).within(bounds)


def ratio_of_sums(top: np.ndarray, bottom: np.ndarray, groups: np.ndarray, seed: int) -> Estimate:
    """`sum(top) / sum(bottom)`, with an interval that holds both the jackknife's and the bootstrap-t interval."""
    codes = np.unique(groups, return_inverse=True)[1]
    tops = np.bincount(codes, top)
    bottoms = np.bincount(codes, bottom)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = tops.sum() / bottoms.sum()
        jackknife = (tops.sum() - tops) / (bottoms.sum() - bottoms)
    if not np.isfinite(value):
        return Estimate(np.nan, withheld="the ratio's denominator is zero" if len(tops) and not bottoms.sum() else "")
    if len(tops) < 2:
        return Estimate(value, withheld=_ONE_TASK)
    if not _is_away_from_zero(bottoms):
        return Estimate(value, withheld="the ratio's denominator cannot be told from zero")
    if _is_constant(jackknife):
        return Estimate(value, withheld=_NO_SPREAD)
    ends = [*_student(value, jackknife, UNBOUNDED)]
    if len(tops) >= 5:  # of fewer, many draws hold one task alone
        ends += _bootstrap_t(value, tops, bottoms, seed)
    return Estimate(value, min(ends), max(ends))


def mean_of_tasks(means: np.ndarray, seed: int) -> Estimate:
    """The mean of one value a task, with its interval."""
    return ratio_of_sums(np.sort(means), np.ones(len(means)), np.arange(len(means)), seed)


def rate_of_tasks(rates: np.ndarray) -> Estimate:
    """The mean of one rate a task. Where each is 0 or 1, the interval is Clopper and Pearson's."""
    if not len(rates) or not np.isin(rates, (0, 1)).all():
        return bounded_mean(rates, (0, 1))
    interval = scipy.stats.binomtest(int(rates.sum()), len(rates)).proportion_ci(method="exact")
    return Estimate(rates.mean(), *interval)


def bounded_mean(means: np.ndarray, bounds: Bounds) -> Estimate:
    """Student's interval after adding a task at each bound, so that it has width even if all tasks agree.

    For a difference of paired shares, that is Bonett and Price's adjustment.
    """
    if not len(means):
        return Estimate(np.nan)
    interval = scipy.stats.ttest_1samp(np.r_[means, bounds], 0).confidence_interval()
    return Estimate(means.mean(), *interval).within(bounds)


def withheld_notes(reasons: Iterable[str]) -> list[str]:
    """A note for each reason in a table's `withheld` column, with the number of intervals that it applies to."""
    counts = Counter(reason for reason in reasons if reason)
    return [
        f"{count} {'interval is' if count == 1 else 'intervals are'} withheld: {reason}"
        for reason, count in counts.items()
    ]


def _draws(groups: int, seed: int, resamples: int) -> np.ndarray:
    return np.random.default_rng(seed).multinomial(groups, np.full(groups, 1 / groups), size=resamples).astype(float)


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def _is_away_from_zero(values: np.ndarray) -> bool:
    has_one_sign = (values > 0).all() or (values < 0).all()
    return bool(has_one_sign or scipy.stats.ttest_1samp(values, 0).pvalue < 0.05)


def _student(value: float, jackknife: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Few tasks cannot show a skew, so the level rises from 95% with very many tasks to 99% with five or fewer."""
    count = len(jackknife)
    tail = max(0.005, 0.025 - 0.1 / count)
    error = np.sqrt((count - 1) * jackknife.var())
    steps = error * scipy.stats.t.ppf([tail, 1 - tail], count - 1)
    # A score is skewed away from a bound that it is near: take the steps on the log of the gap as well.
    gaps = [(bound, value - bound) for bound in bounds if np.isfinite(bound) and value != bound]
    skewed = [bound + gap * np.exp(min(steps[1] / abs(gap), 3)) for bound, gap in gaps]
    return np.r_[value + steps, skewed]


def _bootstrap_t(value: float, tops: np.ndarray, bottoms: np.ndarray, seed: int) -> list[float]:
    counts = np.vstack([np.ones(len(tops)), _draws(len(tops), seed, _RESAMPLES)])
    left = tops - value * bottoms
    totals = counts @ bottoms
    with np.errstate(divide="ignore", invalid="ignore"):
        shifts = counts @ left / totals
        squares = counts @ left**2 - 2 * shifts * (counts @ (left * bottoms)) + shifts**2 * (counts @ bottoms**2)
        errors = np.sqrt(squares) / np.abs(totals)
        pivots = (shifts / errors)[squares > 1e-12 * squares[0]]  # a draw of equal tasks has no error
        own = (tops / bottoms)[bottoms != 0]
    ends = value - errors[0] * np.quantile(pivots[np.isfinite(pivots)], [0.975, 0.025])
    # Where one task stands apart, a draw without it has almost no error, and would put an end arbitrarily far away.
    return list(np.clip(ends, own.min() - np.ptp(own), own.max() + np.ptp(own)))


def _bca(value: float, samples: np.ndarray, jackknife: np.ndarray) -> np.ndarray:
    """Widened for few groups as Student's t is against the normal, which SciPy's BCa interval is not."""
    count = len(jackknife)
    below = ((samples < value).sum() + (samples <= value).sum() + 1) / (2 * len(samples) + 2)
    influence = jackknife.mean() - jackknife
    skew = (influence**3).sum() / (6 * (influence**2).sum() ** 1.5)
    bias = scipy.stats.norm.ppf(below)
    edge = np.sqrt(count / (count - 1)) * scipy.stats.t.ppf(0.975, count - 1)
    ends = bias + np.array([-edge, edge])
    return np.quantile(samples, scipy.stats.norm.cdf(bias + ends / np.maximum(1 - skew * ends, 1e-6)))


def sign_flip(differences: np.ndarray, seed: int) -> float:
    """The two-sided p-value of a paired permutation test. It is exact where there are few enough patterns."""
    if not len(differences) or np.isnan(differences).any():
        return np.nan
    moving = np.sort(differences[differences != 0])  # so that the order of the tasks does not count
    if len(moving) < 2:
        return 1.0

    def size(flipped: np.ndarray, axis: int) -> np.ndarray:
        # SciPy finds ties by a relative tolerance. The constant keeps that wide enough for sums near zero.
        return np.abs(flipped.sum(axis)) + np.abs(moving).sum()

    test = scipy.stats.permutation_test(
        [moving], size, permutation_type="samples", n_resamples=10_000, batch=500, alternative="greater", rng=seed
    )
    return float(test.pvalue)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value, from the two counts of discordant pairs."""
    return float(scipy.stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's correction. A NaN is no test."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return corrected


def cohens_d(a: np.ndarray, b: np.ndarray, seed: int) -> Estimate:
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
    critical = scipy.stats.t.ppf(0.975, pairs - 1)
    return float(scipy.special.nctdtrinc(pairs - 1, 1 - power, critical) / np.sqrt(pairs))
