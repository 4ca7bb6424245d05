"""The analyses that need no model."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT
from scipy import stats
from scipy.spatial.distance import cosine, euclidean

import planlens as pl

RNG = np.random.default_rng(0)


def signal_of(values, tasks=None):
    """From [episode, offset, layer]."""
    index = pd.MultiIndex.from_product([range(n) for n in values.shape], names=["episode", "offset", "layer"])
    table = pd.DataFrame({"distance": values.ravel()}, index).reset_index().eval("offset = offset + 1")
    return table.assign(condition="strip", task_id=table["episode"] if tasks is None else tasks[table["episode"]])


def test_own_arrays_save_and_open_with_their_labels(tmp_path):
    rows = {"episode": ["007", "1e3"], "score": [0.1, np.nan], "won": [True, False], "note": ["a", None]}
    cache = pl.Activations(
        torch.randn(2, 2, 3).bfloat16(), rows, layers=["embed", np.int64(4)], provenance={"by": "me"}
    )
    cache.save(tmp_path / "a.safetensors")
    opened = pl.load_activations(tmp_path / "a.safetensors")
    pd.testing.assert_frame_equal(opened.rows, cache.rows)
    assert (opened.values == cache.values).all() and (opened.layers, opened.provenance) == (["embed", 4], {"by": "me"})


def test_select():
    cache = pl.Activations(RNG.normal(size=(4, 3, 2)), {"step": range(4), "kind": list("abab")}, layers=[2, 4, 6])
    least = 1
    chosen = cache.select("step >= @least", kind="b", layers=[6])
    assert least and (chosen.at(6) == cache.values[[1, 3], 2]).all() and list(chosen.rows["step"]) == [1, 3]
    for bad in ({"layers": [0]}, {"colour": "red"}, {"kind": "c"}, {"where": [0, 1, 1, 0]}, {"where": "colour > 1"}):
        with pytest.raises(pl.PlanlensError):
            cache.select(**bad)
    with pytest.raises(pl.PlanlensError, match="4 rows of values and 2 of labels"):
        pl.Activations(cache.values, {"step": [0, 1]})


def test_paired_diff_matches_rows_by_label_and_equals_scipy():
    a = pl.Activations(RNG.normal(size=(3, 2, 5)), {"episode": "e", "step": [0, 1, 2]})
    b = pl.Activations(RNG.normal(size=(2, 2, 5)), {"episode": "e", "step": [2, 0]})
    with pytest.warns(pl.PlanlensWarning, match="1 rows have no partner"):
        diff = pl.paired_diff(a, b)
    expected = [cosine(a.values[i, layer], b.values[j, layer]) for i, j in [(0, 1), (2, 0)] for layer in (0, 1)]
    np.testing.assert_allclose(diff.distances["distance"], expected)
    np.testing.assert_allclose(diff.vectors.values, a.values[[0, 2]] - b.values[[1, 0]])


@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 2, 4, 5)])
def test_euclidean_and_relative_distances_equal_scipy(shape):
    a, b = np.random.default_rng(1).normal(size=(2, *shape)).astype(np.float32)
    table = pl.paired_diff(pl.Activations(a), pl.Activations(b)).distances
    pairs = list(zip(a.reshape(6, -1), b.reshape(6, -1), strict=True))
    np.testing.assert_allclose(table["euclidean"], [euclidean(x, y) for x, y in pairs], rtol=1e-6)
    np.testing.assert_allclose(table["relative"], [euclidean(x, y) / np.linalg.norm(x) for x, y in pairs], rtol=1e-6)


def test_a_change_of_norm_alone_shows_in_the_relative_distance():
    table = pl.paired_diff(pl.Activations([[3.0, 4.0]]), pl.Activations([[12.0, 16.0]])).distances
    assert table[["distance", "euclidean", "relative"]].to_numpy().tolist() == [[0.0, 15.0, 3.0]]


@pytest.mark.parametrize("released", [False, True])
def test_a_runs_euclidean_and_relative_distances_equal_numpy(model, episodes, released):
    run = pl.load_run(ROOT / "tests/stored/v1/run") if released else pl.replay(model, episodes)
    signal = run.signal.query("condition == 'strip'")
    for table, first in [(signal, "original"), (run.compare("swap", "strip"), "swap")]:
        a, b = (run.activations(condition).values for condition in (first, "strip"))
        gaps = np.linalg.norm(a - b, axis=-1)
        np.testing.assert_allclose(table["euclidean"], gaps.ravel(), rtol=1e-5)
        np.testing.assert_allclose(table["relative"], (gaps / np.linalg.norm(a, axis=-1)).ravel(), rtol=1e-5)
    curve = pl.decay(run, value="relative").set_index(["condition", "offset"])
    assert curve.loc[("strip", 1), "mean"] == pytest.approx(signal.query("offset == 1")["relative"].mean())


def test_paired_diff_refuses_what_it_cannot_pair():
    a = pl.Activations(np.ones((2, 3)))
    for b, message in [
        (pl.Activations(np.ones((2, 4))), "differ in site, layers or width"),
        (pl.Activations(np.ones((2, 3)), {"row": [0, 0]}), "several rows"),
        (pl.Activations(np.zeros((2, 3))), "no cosine"),
    ]:
        with pytest.raises(pl.PlanlensError, match=message):
            pl.paired_diff(a, b)


def test_decay_and_layer_sweep_equal_numpy_and_scipy():
    values = np.random.default_rng(0).gamma(2, size=(60, 2, 3))
    curve = pl.decay(signal_of(values), layers=[0, 2])
    per_episode = values[:, :, [0, 2]].mean(2)
    np.testing.assert_allclose(curve["mean"], per_episode.mean(0))
    student = stats.ttest_1samp(per_episode[:, 0], 0).confidence_interval()
    low, high = curve.loc[0, ["low", "high"]]  # Student's interval, widened where the bootstrap shows a skew
    assert 0.95 * student.low <= low <= student.low + 1e-9
    assert student.high - 1e-9 <= high <= 1.05 * student.high
    np.testing.assert_allclose(pl.layer_sweep(signal_of(values), offset=2)["mean"], values[:, 1].mean(0))


def test_repeats_of_a_task_do_not_narrow_the_interval():
    values = RNG.gamma(2, size=(20, 1, 1))
    once, repeated = pl.decay(signal_of(values)), pl.decay(signal_of(values.repeat(9, 0), np.arange(20).repeat(9)))
    np.testing.assert_allclose(repeated[["low", "high"]], once[["low", "high"]])
    assert repeated["episodes"][0] == 180


def test_the_decay_factor_uses_only_episodes_with_both_offsets():
    table = signal_of(np.array([[4.0, 1.0], [8.0, 3.0], [100.0, 0.0]])[..., None]).iloc[:-1]
    assert pl.decay_factor(table)[["factor", "episodes"]].to_numpy().tolist() == [[3.0, 2]]


def test_grouping_by_an_episode_field_and_plotting(model):
    run = pl.replay(model, pl.example_episodes(4), conditions=["strip"], layers=["embed", 1, "final_norm"])
    curve = pl.decay(run, by="task_type")
    washing = run.signal.query("episode in ['household-0', 'household-3'] and offset == 1")
    assert curve.query("task_type == 'wash' and offset == 1")["mean"].item() == pytest.approx(
        washing["distance"].mean()
    )
    assert [line.get_label() for line in pl.plot_decay(curve).lines] == ["wash, strip", "heat, strip", "cool, strip"]
    as_from_csv = run.signal.astype({"layer": str})
    assert list(pl.layer_sweep(as_from_csv)["layer"]) == ["embed", 1, "final_norm"]
    assert pl.plot_heatmap(as_from_csv).images[0].get_array().shape[0] == 3
    with pytest.raises(pl.PlanlensError, match="no column 'colour'"):
        pl.decay(run, by="colour")
