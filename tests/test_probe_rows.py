"""Which rows a probe uses, how they are grouped, and that their order does not count."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from synthetic import world

import planlens as pl


def reordered(states, order):
    return pl.Activations(states.values[order], states.rows.iloc[order], provenance=states.provenance)


def assert_same_results(before, after, order):
    pd.testing.assert_frame_equal(after.scores, before.scores, check_exact=True)
    assert after.p_value == before.p_value
    ours, theirs = (r.predictions.query("predictor == 'probe'").drop(columns="row") for r in (before, after))
    pd.testing.assert_frame_equal(theirs, ours.iloc[order].reset_index(drop=True), check_exact=True)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (None, {"alpha": [1, 100]}),
        (None, {"protocol": "paper"}),
        (["episode"], {"kind": "logistic"}),
        (["tokens"], {}),
    ],
)
def test_the_order_of_the_rows_changes_no_table(columns, options):
    states, labels, _ = world("planted", episodes=24, layers=2)
    states.rows = states.rows[columns or list(states.rows)]
    order = np.random.default_rng(0).permutation(len(states))
    before = pl.evaluate_probe(states, labels, shuffles=5, **options)
    after = pl.evaluate_probe(reordered(states, order), labels[order], shuffles=5, **options)
    assert_same_results(before, after, order)
    pd.testing.assert_frame_equal(after.sweep, before.sweep, check_exact=True)
    np.testing.assert_array_equal(after.probe.weights, before.probe.weights)
    if columns is None:
        events = {f"e{number}": number % 8 or None for number in range(24)}
        pd.testing.assert_frame_equal(after.lead_time(events), before.lead_time(events))


def test_the_order_of_the_rows_changes_no_table_of_classes_or_of_a_transfer():
    states, labels, _ = world("planted", episodes=24, layers=2)
    order = np.random.default_rng(0).permutation(len(states))
    names = states.rows["text"].to_numpy()
    before = pl.evaluate_probe(states, names, shuffles=5)
    assert_same_results(before, pl.evaluate_probe(reordered(states, order), names[order], shuffles=5), order)

    probe = pl.fit_probe(*world("noise", seed=1, layers=2)[:2])
    before = pl.transfer_probe(probe, states, labels)
    after = pl.transfer_probe(probe, reordered(states, order), labels[order])
    assert_same_results(before, after, order)
    assert after.p_value_within_step == before.p_value_within_step
    assert after.chance_angles == before.chance_angles


def test_rows_before_the_plan_are_counted_and_can_be_kept():
    states, labels, _ = world("planted", episodes=12, layers=2)
    states.rows["offset"] -= 2
    note = "24 of 96 rows were left out, because they come before the plan"
    result = pl.evaluate_probe(states, labels, shuffles=0)
    assert note in str(result)
    assert result.summary()["rows_before_plan_left_out"] == 24
    with pytest.warns(pl.PlanlensWarning, match=note):
        leaving = pl.fit_probe(states, labels)

    kept = pl.evaluate_probe(states, labels, shuffles=0, keep_before_plan=True)
    assert kept.summary()["rows"] == 96
    assert "left out" not in str(kept)
    keeping = pl.fit_probe(states, labels, layers=[1], keep_before_plan=True)
    np.testing.assert_allclose(keeping.weights, Ridge().fit(states.at(1), labels).coef_)

    target, target_labels, _ = world("planted", seed=1, episodes=12, layers=2)
    target.rows["offset"] -= 2
    assert note in str(pl.transfer_probe(leaving, target, target_labels))
    assert pl.transfer_probe(keeping, target, target_labels).summary()["rows"] == 96


def test_a_users_groups_make_the_folds():
    states, labels, _ = world("fingerprint", width=64, layers=2)
    rooms = states.rows["task_id"].to_numpy()
    unnamed = pl.Activations(states.values, {"room": rooms})
    assert pl.evaluate_probe(unnamed, labels, shuffles=0).score("r2") > 0.9  # the state names the room
    by_name = pl.evaluate_probe(unnamed, labels, groups="room", shuffles=0)
    by_value = pl.evaluate_probe(unnamed, labels, groups=list(rooms), shuffles=0)
    assert by_name.score("r2") < 0.1
    assert by_name.summary()["groups"] == 20
    assert by_name.predictions.query("predictor == 'probe'").groupby(rooms)["fold"].nunique().max() == 1
    assert "treat them as independent" not in str(by_name)
    pd.testing.assert_frame_equal(by_value.scores, by_name.scores)
    assert pl.fit_probe(unnamed, labels, groups="room").training == by_name.probe.training
    assert "values of task_id on both sides" in str(pl.evaluate_probe(states, labels, groups="episode", shuffles=0))


def test_a_withheld_interval_gives_its_reason_and_no_verdict(tmp_path):
    result = pl.evaluate_probe(*world("planted", episodes=12, layers=2)[:2], shuffles=0, out=tmp_path)
    reason = result.summary()["withheld"]["r2_within_step"]
    assert "tasks" in reason
    assert result.beats_clock is None
    assert f"It is not known whether the probe is only a clock: {reason}" in str(result)
    assert reason in (tmp_path / "report.html").read_text()
