import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from synthetic import world

import planlens as pl
from planlens.probes import within_step


@pytest.fixture(scope="module")
def probe():
    return pl.fit_probe(*world("planted", episodes=100)[:2])


def test_a_shared_direction_transfers_and_recalibration_mends_a_shift(probe):
    states, labels, direction = world("planted", seed=1, episodes=100)
    states.values[:, 1] -= 8 * direction
    result = pl.transfer_probe(probe, states, labels)
    active = result.predictions.query("predictor == 'probe'")["active"]
    assert result.score("auroc") == pytest.approx(roc_auc_score(active, states.at(1) @ probe.weights))
    assert result.score("auroc") > 0.9 and result.score("auroc", "own") > 0.9 and result.p_value < 0.001
    assert result.score("f1") < 0.3 and result.score("f1", "isotonic") > 0.7
    own = pl.fit_probe(states, labels, layers=[1])
    assert result.angle == pytest.approx(np.degrees(np.arccos(own.direction @ probe.direction)))
    assert result.angle < 25 < result.chance_angles[0] < 90 < result.chance_angles[1]
    assert "carries over more than a clock" in result.notes[0]
    assert result.p_value_within_step < 0.001


def test_another_direction_does_not_transfer(probe):
    result = pl.transfer_probe(probe, *world("planted", seed=1, turn=1)[:2])
    assert (
        result.score("auroc", "own") > 0.9 and result.score("auroc") < 0.65 and "no closer than chance" in str(result)
    )
    directions = np.random.default_rng(0).normal(size=(20000, 16))
    angles = np.degrees(np.arccos(directions[:, 0] / np.linalg.norm(directions, axis=1)))
    np.testing.assert_allclose(result.random_angles, np.percentile(angles, [2.5, 97.5]), atol=1)


def test_a_clock_transfers_and_is_called_one():
    result = pl.transfer_probe(pl.fit_probe(*world("clock")[:2]), *world("clock", seed=1)[:2])
    assert result.score("auroc") > 0.9
    assert result.p_value < 0.001
    assert result.p_value_within_step > 0.05
    assert "no better than a clock" in result.notes[0]
    assert next(iter(result.summary())) == "p_value_within_step"


def test_a_clock_of_the_step_is_no_signal_where_offsets_differ_from_steps():
    states, labels, _ = world("clock", seed=1)
    states.rows["offset"] += np.repeat(np.arange(40) % 4, 8)
    assert not pl.transfer_probe(pl.fit_probe(*world("clock")[:2]), states, labels).beats_clock


@pytest.mark.parametrize(("shared", "least", "most"), [(0, 0.02, 0.08), (0.7, 0.9, 1)])
def test_the_test_with_the_step_held_fixed_passes_a_clock_one_time_in_20(shared, least, most):
    """Episodes are unequally long and alike within, and the noise is skewed and shrinks with the step."""
    rng = np.random.default_rng(0)
    passed = []
    for seed in range(300 if shared == 0 else 40):
        lengths = rng.integers(3, 15, 20)
        groups = np.repeat(np.arange(20), lengths)
        steps = np.concatenate([np.arange(length) for length in lengths])
        ours, theirs = rng.normal(size=(2, 20))[:, groups] + rng.normal(size=(2, len(groups)))
        labels = (3 + np.exp(ours / 2)) / (1 + steps)
        values = (3 + np.exp((shared * ours + theirs) / 2)) / (1 + steps)
        passed.append(within_step.p_value(values, labels, steps, groups, seed) < 0.05)
    assert least <= np.mean(passed) <= most


def test_the_tasks_that_a_probe_was_fitted_on_are_left_out():
    states, labels, _ = world("planted")
    early = states.rows.index < 160
    probe = pl.fit_probe(states.select(early), labels[early])
    with pytest.warns(pl.PlanlensWarning, match="160 rows are of tasks that the probe was fitted on"):
        assert set(pl.transfer_probe(probe, states, labels).predictions["episode"]) == set(
            states.rows["episode"][~early]
        )
    with pytest.raises(pl.PlanlensError, match="every one of these tasks"):
        pl.transfer_probe(probe, states.select(early), labels[early])


def test_another_width_needs_a_map_which_sees_only_training_episodes():
    states, labels, _ = world("planted", episodes=80)
    rng, early = np.random.default_rng(1), states.rows.index < 320
    values = rng.normal(size=(640, 6, 24))
    values[:, 3] = states.at(1) @ rng.normal(size=(16, 24)) + 5  # block 3 of 6 is as deep as block 1 of 3
    wide = pl.Activations(values, states.rows, provenance={"model": "wide", "blocks": 6})
    probe = pl.fit_probe(states.select(early), labels[early])
    with pytest.raises(pl.PlanlensError, match=r"width 16 and these states 24.*map_probe"):
        pl.transfer_probe(probe, wide, labels)

    mapped = pl.map_probe(probe, states, wide.select(np.arange(640) != 7))
    assert (mapped.layer, mapped.training["mapped_from"]["rows"]) == (3, 319)
    np.testing.assert_allclose(mapped.predict(wide), probe.predict(states), atol=0.01)
    assert pl.transfer_probe(mapped, wide, labels).score("auroc") > 0.9
    wide.values[~early] = 0
    np.testing.assert_allclose(pl.map_probe(probe, states, wide.select(np.arange(640) != 7)).weights, mapped.weights)
    with pytest.raises(pl.PlanlensError, match="only 0 paired steps"):
        pl.map_probe(probe, states, wide.select(~early))


def test_a_perfect_probe_has_a_high_f1_where_the_labels_lie_higher(probe):
    states, _, direction = world("planted", seed=1)
    states.values[:, 1] += 8 * direction
    result = pl.transfer_probe(probe, states, probe.predict(states))
    assert result.tau > probe.tau + 1 and result.score("f1") == 1


def test_training_rows_are_known_again_without_a_task_column_and_another_site_is_named():
    states, labels, _ = world("noise", width=400)
    own = pl.Activations(states.values, states.rows[["episode"]])
    probe = pl.fit_probe(own, labels)
    with pytest.raises(pl.PlanlensError, match="every one of these tasks"):
        pl.transfer_probe(probe, own, labels)
    with pytest.warns(pl.PlanlensWarning) as told:
        pl.transfer_probe(probe, pl.Activations(states.values[::-1] + 1, own.rows, site="mlp_out"), labels)
    assert "another site" in str(told[0].message) and "ids of the probe's training episodes" in str(told[1].message)
