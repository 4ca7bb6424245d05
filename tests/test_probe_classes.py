"""Probes of text labels and of several classes, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid
from synthetic import world

import planlens as pl
from planlens.storage.arrays import read_arrays

NAMES = np.array(["go", "open", "take"])


def three_classes(name="planted", **options):
    states, labels, _ = world(name, layers=2, **options)
    return states, NAMES[np.digitize(labels, np.quantile(labels, [0.5, 0.8]))]


def lines(result, predictor="probe"):
    return result.predictions[result.predictions["predictor"] == predictor]


def probabilities(rows):
    return rows[[f"probability_{name}" for name in NAMES]].to_numpy()


@pytest.fixture(scope="module")
def planted():
    states, labels = three_classes()
    return states, labels, pl.evaluate_probe(states, labels, kind="logistic", alpha=[1, 1000])


@pytest.mark.parametrize(("kind", "model"), [("ridge", RidgeClassifier(3.0)), ("mean_difference", NearestCentroid())])
def test_the_classes_called_equal_scikit_learns(kind, model):
    states, labels = three_classes()
    result = pl.evaluate_probe(states, labels, kind=kind, alpha=3.0, shuffles=30)
    assert result.chosen_layers == [1] * 5
    expected = cross_val_predict(model, states.at(1), labels, cv=PredefinedSplit(lines(result)["fold"]))
    assert list(lines(result)["predicted"]) == list(expected)
    assert result.p_value < 0.05
    assert result.score("auroc", "shuffled") == pytest.approx(0.5, abs=0.05)
    probe = pl.fit_probe(states, labels, kind=kind, alpha=3.0)
    assert list(probe.classify(states)) == list(model.fit(states.at(1), labels).predict(states.at(1)))


def test_multinomial_probabilities_equal_those_of_a_grid_search_in_each_fold(planted):
    states, labels, result = planted
    folds = lines(result)["fold"].to_numpy()
    for fold in range(5):
        train = folds != fold
        inner = PredefinedSplit(folds[train])
        search = GridSearchCV(LogisticRegression(tol=1e-8), {"C": [1, 1e-3]}, scoring="neg_log_loss", cv=inner)
        expected = search.fit(states.at(1)[train], labels[train]).predict_proba(states.at(1)[~train])
        np.testing.assert_allclose(probabilities(lines(result))[~train], expected, atol=0.01)


@pytest.mark.parametrize("predictor", ["probe", "majority", "step_only", "length_only", "bag_of_words"])
def test_scores_equal_scikit_learns(planted, predictor):
    _, labels, result = planted
    rows = lines(result, predictor)
    expected = {
        "accuracy": metrics.accuracy_score(labels, rows["predicted"]),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, rows["predicted"]),
        "auroc": metrics.roc_auc_score(labels, probabilities(rows), multi_class="ovr"),
        "f1": metrics.f1_score(labels, rows["predicted"], average="macro"),
        "brier": metrics.brier_score_loss(labels, probabilities(rows), scale_by_half=True),
    }
    assert {name: result.score(name, predictor) for name in expected} == pytest.approx(expected)


def test_each_class_is_scored_and_the_page_is_saved(planted, tmp_path):
    _, labels, result = planted
    called = lines(result)["predicted"]
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(labels, called))
    precision = result.by_class.query("metric == 'precision'")["value"]
    np.testing.assert_allclose(precision, metrics.precision_score(labels, called, average=None))
    assert result.summary()["accuracy_majority"] == 0.5
    result.save(tmp_path)
    assert list(pd.read_csv(tmp_path / "by_class.csv")["class"].unique()) == list(NAMES)
    assert "called take" in (tmp_path / "report.html").read_text()


def test_classes_that_only_the_step_gives_are_flagged(planted):
    assert planted[2].beats_clock
    states, labels = three_classes("clock")
    result = pl.evaluate_probe(states, labels, layers=[1], shuffles=0)
    assert result.score("auroc") > 0.8
    assert result.beats_clock is False

    indicators = pd.get_dummies(labels).astype(float)
    folds = lines(result)["fold"].to_numpy()
    steps = states.rows["step"]
    errors = np.zeros(2)
    for fold in range(5):
        train = folds != fold
        left = indicators.to_numpy() - indicators[train].groupby(steps[train]).mean().loc[steps].to_numpy()
        read = Ridge().fit(states.at(1)[train], left[train]).predict(states.at(1)[~train])
        errors += [np.square(left[~train] - read).sum(), np.square(left[~train]).sum()]
    assert result.score("r2_within_step") == pytest.approx(1 - errors[0] / errors[1])


@pytest.mark.parametrize("kind", ["logistic", "mean_difference"])
def test_a_class_that_an_inner_fold_lacks_is_still_learnt(kind):
    states, labels, _ = world("planted", episodes=10, layers=2)
    rare = states.rows["episode"].isin(["e0", "e2"]).to_numpy()
    states.values[rare, 1, 0] += 30
    result = pl.evaluate_probe(states, np.where(rare, "rare", NAMES[(labels > 0) * 1]), kind=kind, shuffles=3)
    assert result.confusion.loc["rare", "rare"] >= 14  # of 16; a class that was not learnt has none


def test_text_of_two_values_is_true_and_false_with_names(tmp_path):
    states, labels, _ = world("planted", layers=2)
    names = np.where(labels > 0, "stuck", "fine")
    result = pl.evaluate_probe(states, list(names), shuffles=0)
    pd.testing.assert_frame_equal(result.scores, pl.evaluate_probe(states, labels > 0, shuffles=0).scores)
    assert "active where its label is 'stuck'" in str(result)
    result.probe.save(tmp_path / "probe.safetensors")
    probe = pl.load_probe(tmp_path / "probe.safetensors")
    assert list(probe.classify(states)) == list(RidgeClassifier().fit(states.at(1), names).predict(states.at(1)))
    other_way = pl.fit_probe(states, pd.Categorical(names, ["stuck", "unused", "fine"]))
    np.testing.assert_allclose(other_way.weights, -probe.weights)

    target, labels, _ = world("planted", seed=1, layers=2)
    assert pl.transfer_probe(probe, target, np.where(labels > 0, "stuck", "fine")).score("auroc") > 0.9
    with pytest.raises(pl.PlanlensError, match="the probe's classes are"):
        pl.transfer_probe(probe, target, np.where(labels > 0, "bad", "good"))


def test_whole_numbers_are_amounts_unless_they_are_categorical(planted):
    states, labels, _ = planted
    numbers = np.searchsorted(NAMES, labels)
    assert pl.fit_probe(states, pd.Categorical(numbers)).classes == [0, 1, 2]
    with pytest.raises(pl.PlanlensError, match=r"If the labels are classes, give pd.Categorical\(labels\)"):
        pl.evaluate_probe(states, 2 - numbers + (numbers == 2) * 3, shuffles=0)


def test_a_probe_of_classes_saves_in_format_2_and_format_1_stays(planted, tmp_path):
    states, labels, result = planted
    path = tmp_path / "probe.safetensors"
    result.probe.save(path)
    assert read_arrays(path, "probe")[1]["format_version"] == 2
    probe = pl.load_probe(path)
    assert probe.classes == list(NAMES)
    np.testing.assert_array_equal(probe.probability(states), result.probe.probability(states))
    for refused in (
        lambda: probe.direction,
        lambda: pl.ProbeMonitor(path),
        lambda: pl.transfer_probe(probe, states, labels),
    ):
        with pytest.raises(pl.PlanlensError, match="needs a probe of two classes"):
            refused()
    np.testing.assert_allclose(pl.map_probe(probe, states, states).predict(states), probe.predict(states), atol=0.05)

    released = pl.load_probe(ROOT / "tests/stored/v1/probe.safetensors")
    assert released.classes == []
    released.save(path)
    assert read_arrays(path, "probe")[1]["format_version"] == 1


def test_numbered_classes_that_leave_no_threshold_get_the_cure():
    states = pl.Activations(np.random.default_rng(0).normal(size=(60, 1, 4)))
    with pytest.raises(pl.PlanlensError, match=r"give pd\.Categorical"):
        pl.evaluate_probe(states, np.arange(60) % 3)


def test_too_few_shuffles_give_no_verdict_and_the_table_reads_in_latex():
    labels = np.arange(60) % 2
    states = pl.Activations(np.random.default_rng(0).normal(size=(60, 1, 4)) + labels[:, None, None])
    result = pl.evaluate_probe(states, labels, shuffles=3)
    assert "needs more shuffles to be told from shuffled labels (p = 0.25)" in str(result)
    assert "textbackslash" not in pl.to_latex(result.table())
