"""Intervals hold the truth in at least 90% of seeded simulations, or are withheld with a reason."""

import runpy
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, ttest_1samp

import planlens as pl
from planlens import stats
from planlens.probes import scores

SIMULATION = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "interval_coverage.py"))


def is_too_low(covered, trials):
    """Whether a coverage of 90% would give so few less than once in a thousand runs."""
    return binom.cdf(np.round(covered * trials), trials, 0.9) < 0.001


def signal(distances):
    """From distances as [offset, task]."""
    offsets, tasks = np.indices(distances.shape)
    return pd.DataFrame({"episode": tasks.ravel(), "offset": offsets.ravel() + 1, "distance": distances.ravel()})


@pytest.mark.parametrize("tasks", [2, 3, 4])
def test_decay_covers_a_skewed_mean_with_few_tasks(tasks):
    """Each offset is one trial."""
    distances = 0.01 * np.random.default_rng(tasks).lognormal(0, 0.5, (400, tasks))
    truth = 0.01 * np.exp(0.5**2 / 2)
    curve = pl.decay(signal(distances))
    assert curve["withheld"].eq("").all()
    assert ((curve["low"] <= truth) & (truth <= curve["high"])).mean() >= 0.9


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3])
def test_one_task_that_stands_apart_does_not_throw_an_end_far_beyond_every_task(noise):
    distances = noise * np.random.default_rng(0).random((1, 40))
    distances[0, 7] = 0.2
    (line,) = pl.decay(signal(distances)).to_dict("records")
    assert line["low"] <= line["mean"] < line["high"] <= 0.4


@pytest.mark.parametrize(
    ("trial", "tasks", "trials"),
    [
        *[(partial(SIMULATION["means"], unequal=True), tasks, 100) for tasks in (2, 4, 10)],
        *[(SIMULATION["outcomes"], tasks, 200) for tasks in (2, 5, 30)],
        (SIMULATION["effects"], 15, 60),
        (SIMULATION["probe_scores"], 15, 60),
    ],
)
def test_every_kind_of_interval_covers(trial, tasks, trials):
    found = SIMULATION["coverage"](trial, tasks, trials)
    assert found["given"].max() == 1
    given = found[found["given"] > 0]
    too_low = is_too_low(given["covered"], np.round(given["given"] * trials))
    assert list(given.index[too_low]) == []


def test_an_out_of_fold_auroc_covers_a_half_where_the_predictor_knows_nothing():
    """The prediction is the other folds' mean label. Pooled over folds, that ranks the rows backwards."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 8)
    folds = groups % 5
    bootstraps = {"plain": scores.Bootstrap(groups, 0, 200), "by fold": scores.Bootstrap(groups, 0, 200, folds)}
    covered = []
    for _ in range(100):
        labels = rng.normal(size=30)[groups] + rng.normal(size=len(groups))
        means = np.array([labels[folds != fold].mean() for fold in range(5)])
        auroc = scores.auroc(labels > 0, means[folds])
        found = {name: bootstrap(auroc, "auroc") for name, bootstrap in bootstraps.items()}
        covered.append({name: low <= 0.5 <= high for name, (_, low, high) in found.items()})
    coverage = pd.DataFrame(covered).mean()
    assert coverage["plain"] < 0.9
    assert coverage["by fold"] >= 0.9


def test_a_mean_of_few_tasks_has_students_99_percent_interval():
    means = np.array([0.3, 1.1, 0.4, 2.0])
    assert stats.mean_of_tasks(means, 0)[1:] == pytest.approx(ttest_1samp(means, 0).confidence_interval(0.99))


@pytest.mark.parametrize("solved", [0, 3, 8])
def test_a_success_rate_has_the_exact_binomial_interval(solved):
    outcomes = (np.arange(8) < solved).astype(float)
    _, low, high = stats.rate_of_tasks(outcomes)
    assert binom.sf(solved - 1, 8, low) == pytest.approx(0.025) if solved else low == 0
    assert binom.cdf(solved, 8, high) == pytest.approx(0.025) if solved < 8 else high == 1


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("tenths", [[0, 0], [3], [-2, 0, -1], [-1, 2, -2, 1], [3, -2, -1, -2, 2, 2, 1, 3, 3, 1, 2]])
def test_the_sign_flip_test_counts_ties_as_whole_numbers_do(tenths, precision):
    sums = np.array(list(product((-1, 1), repeat=len(tenths)))) @ tenths
    expected = np.mean(np.abs(sums) >= abs(sum(tenths)))
    assert stats.sign_flip(np.array(tenths, precision) / 10, 0) == pytest.approx(expected)


def test_a_missing_difference_gives_no_p_value():
    assert np.isnan(stats.sign_flip(np.array([np.nan, 1.0, 2.0]), 0))


@pytest.mark.parametrize(("gained", "lost", "p"), [(0, 0, 1), (2, 2, 1), (4, 0, 2 / 16), (1, 5, 14 / 64)])
def test_mcnemars_test_is_exact(gained, lost, p):
    assert stats.mcnemar(gained, lost) == pytest.approx(p)


@pytest.mark.parametrize(("distances", "reason"), [([0.2], "only one task"), ([0.2, 0.2, 0.2], "the same value")])
def test_a_withheld_interval_gives_its_reason_wherever_the_table_goes(distances, reason, tmp_path):
    curve = pl.decay(signal(np.array([distances, distances])))
    assert curve[["low", "high"]].isna().all(axis=None)
    assert curve["withheld"].str.contains(reason).all()
    assert reason in pl.to_latex(curve)
    report = pl.Report("Withheld")
    report.table(curve)
    report.figure("decay", pl.plot_decay(curve, log=True))
    report.save(tmp_path)
    assert reason in (tmp_path / "report.html").read_text()


def test_a_decay_factor_over_a_zero_says_why_there_is_none():
    factor = pl.decay_factor(signal(np.array([[0.1, 0.2, 0.3], [0, 0, 0]])))
    assert factor["withheld"].item() == "the ratio's denominator is zero"


def test_the_order_of_the_rows_changes_no_interval():
    table = signal(np.random.default_rng(0).lognormal(size=(2, 12)))
    shuffled = table.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(pl.decay(shuffled), pl.decay(table))
    pd.testing.assert_frame_equal(pl.decay_factor(shuffled), pl.decay_factor(table))
