"""The recipes that redo a whole paper, and the ladder of models, end to end."""

import math

import pytest
from helpers import counted_passes, run_recipe

import planlens as pl

pytestmark = pytest.mark.usefixtures("no_report")
SHORT = ["--max-new-tokens", 4, "--plan-tokens", 6]


def figures_of(summary):
    return {line["key"]: line for line in summary["figures"]}


def mean_distance(folder, condition, offset):
    signal = pl.load_run(folder).signal
    return signal.loc[(signal["condition"] == condition) & (signal["offset"] == offset), "distance"].mean()


def test_the_paper_is_redone_with_every_figure_measured_or_explained_and_then_resumes(folder, wider, tmp_path):
    arguments = ["--model", folder, "--other-model", wider, "--limit", 8, *SHORT]
    summary = run_recipe("paper", tmp_path, *arguments)
    figures = figures_of(summary)
    assert summary["failed_parts"] == {}
    assert [key for key, line in figures.items() if line["yours"] is None and not line["note"]] == []
    assert figures["signal_1"]["paper"].startswith("0.453")
    assert figures["signal_1"]["yours"] == pytest.approx(mean_distance(tmp_path / "errands/replay", "strip", 1))
    assert figures["swap"]["yours"] == pytest.approx(mean_distance(tmp_path / "errands/replay", "swap", 1))
    assert 0 <= figures["other_auroc"]["yours"] <= 1
    assert "<think>" in figures["strict_gain"]["note"]
    assert "Generated errands stand in for ALFWorld" in (tmp_path / "report.html").read_text()

    with counted_passes() as passes:
        resumed = run_recipe("paper", tmp_path, *arguments, "--only", "decay,stress")
    with counted_passes() as self_check:
        pl.load_model(folder)
    assert passes == self_check
    assert figures_of(resumed)["none"] == figures["none"]
    assert figures_of(resumed)["top_heads"]["note"] == "not measured: left out by --only"


@pytest.mark.parametrize("name", ["paper", "companion"])
def test_a_dry_run_prints_the_cost_and_runs_no_model(name, folder, tmp_path, capsys):
    with counted_passes() as passes:
        run_recipe(name, tmp_path / "out", "--model", folder, "--dry-run")
    assert passes == []
    assert not (tmp_path / "out").exists()
    (total,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("in all"))
    assert all(int(count.replace(",", "")) > 0 for count in total.split()[2:])


def test_the_ladder_measures_each_model_on_the_same_episodes(folder, wider, tmp_path):
    summary = run_recipe("ladder", tmp_path, "--model", folder, "--also", wider)
    replays = sorted(tmp_path.glob("*/replay"), key=lambda path: wider.name in path.parent.name)
    first, second = (pl.load_run(path).episodes["episode"].tolist() for path in replays)
    assert first == second

    swaps = [line for line in summary["decay"] if line["condition"] == "swap" and line["offset"] == 1]
    assert [line["model"] for line in swaps] == [folder.name, wider.name]
    assert [line["mean"] for line in swaps] == pytest.approx([mean_distance(path, "swap", 1) for path in replays])
    for table in ("probe", "carry_over", "stress"):
        assert {line["model"] for line in summary[table]} == {folder.name, wider.name}


@pytest.mark.remote
def test_the_paper_runs_on_ndif(server, folder, model, tmp_path):
    with server.sharing(folder):
        summary = run_recipe("paper", tmp_path, "--model", folder, "--remote", "--max-steps", 3, *SHORT)
    assert summary["failed_parts"] == {}
    assert pl.load_run(tmp_path / "errands/replay").provenance["backend"] == "ndif"

    local = pl.replay(model, tmp_path / "errands/episodes/episodes.jsonl", conditions=["strip"], layers="paper")
    at_one = local.signal.query("offset == 1")["distance"].mean()
    assert figures_of(summary)["signal_1"]["yours"] == pytest.approx(at_one, rel=1e-3)
    assert not math.isnan(figures_of(summary)["none"]["yours"])


@pytest.mark.remote
def test_the_companion_paper_runs_on_ndif(server, folder, tmp_path):
    sizes = ["--train", 15, "--pilot", 1, "--limit", 1, "--layers", 1, "--llm-mode", "choice"]
    with server.sharing(folder):
        figures = figures_of(run_recipe("companion", tmp_path, "--model", folder, "--remote", *sizes))
    assert 0 <= figures["auroc"]["yours"] <= 1
    assert 0 <= figures["success_probe"]["yours"] <= 100
    assert figures["extra_passes"]["note"] == "not measured: a server's passes cannot be counted"
