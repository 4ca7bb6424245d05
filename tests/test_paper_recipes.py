"""The recipes that redo a whole paper, and the ladder of models, end to end."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import among_recipes, chat_ids, counted_passes, plain_logprobs, run_recipe
from scipy import stats
from sklearn.metrics import roc_auc_score

import planlens as pl

with among_recipes():
    from papers import companion_figures, plans_parts, plans_proxy, plans_stress, plans_thinking

pytestmark = pytest.mark.usefixtures("no_report")
SHORT = ["--max-new-tokens", 4, "--plan-tokens", 6]


def figures_of(summary):
    return {line["key"]: line for line in summary["figures"]}


def mean_distance(folder, condition, offset):
    signal = pl.load_run(folder).signal
    return signal.loc[(signal["condition"] == condition) & (signal["offset"] == offset), "distance"].mean()


def test_the_paper_is_redone_with_every_figure_measured_or_explained_and_then_resumes(folder, wider, tmp_path):
    arguments = ["--model", folder, "--other-model", wider, "--readers", wider, "--limit", 8, *SHORT]
    summary = run_recipe("paper", tmp_path, *arguments)
    figures = figures_of(summary)
    assert summary["failed_parts"] == {}
    assert [key for key, line in figures.items() if line["yours"] is None and not line["note"]] == []
    assert figures["signal_1"]["paper"].startswith("0.453")
    assert figures["signal_1"]["yours"] == pytest.approx(mean_distance(tmp_path / "errands/replay", "strip", 1))
    assert figures["swap"]["yours"] == pytest.approx(mean_distance(tmp_path / "errands/replay", "swap", 1))
    assert 0 <= figures["other_auroc"]["yours"] <= 1
    assert "<think>" in figures["strict_gain"]["note"]
    assert [line["reader"] for line in summary["offline"]] == ["own", wider.name]
    assert {line["ranker"] for line in summary["proxy"]} == {wider.name, "word overlap", "recency"}
    assert "Generated errands stand in for ALFWorld" in (tmp_path / "report.html").read_text()

    with counted_passes() as passes:
        resumed = run_recipe("paper", tmp_path, *arguments, "--only", "decay,stress")
    with counted_passes() as self_check:
        pl.load_model(folder)
    assert passes == self_check
    assert figures_of(resumed)["none"] == figures["none"]
    assert figures_of(resumed)["top_heads"]["note"] == "not measured: left out by --only"


def test_the_offline_loss_is_ranked_against_success_by_the_arms_means():
    rng = np.random.default_rng(0)
    nats = pd.DataFrame(rng.normal(np.arange(6), 3, (30, 6)))
    success = pd.DataFrame(rng.random((30, 6)) < np.linspace(0.2, 0.8, 6))
    found = plans_stress.rank_correlation(nats, success)
    assert found["correlation"] == pytest.approx(stats.spearmanr(nats.mean(), success.mean()).statistic)

    def of(tasks):
        return stats.spearmanr(nats.iloc[tasks].mean(), success.iloc[tasks].mean()).statistic

    plain = stats.bootstrap([np.arange(30)], of, n_resamples=1000, method="percentile", rng=1).confidence_interval
    assert [found["low"], found["high"]] == pytest.approx(plain, abs=0.08)


def test_a_score_that_knows_only_the_task_and_the_step_is_at_chance_within_a_task():
    rng, episodes, lines = np.random.default_rng(0), [], []
    for task, run in np.ndindex(12, 4):
        won = run <= task % 3
        episodes.append(pl.Episode(f"{task}-{run}", (pl.Message("user"),), {"task": f"t{task}", "success": won}))
        for step in range(3 if won else 6):
            label = bool((step + run) % 2)
            lines.append((f"{task}-{run}", task, step, label, label + rng.normal(), step - task % 3, float(not won)))
    steps = pd.DataFrame(lines, columns=["episode", "task", "step", "label", *companion_figures.PREDICTORS])
    found = companion_figures.within_tasks(steps, episodes).set_index(["finds", "predictor"])["auroc"]
    plain = [roc_auc_score(rows["label"], rows["probe"]) for _, rows in steps.groupby("task")]
    assert found["the label", "probe"] == pytest.approx(np.mean(plain))
    assert found["failure", "progress"] == 0.5 and found["failure", "repeated action"] == 1


def test_a_tie_for_the_top_counts_as_a_guess():
    step = pd.DataFrame({"own": [3, 1, 2, 0], "tied": [5, 5, 0, 1]})
    found = plans_proxy.agreement(step, "tied")
    assert found["same_top"] == 0.5 and found["spearman"] == pytest.approx(stats.spearmanr(step).statistic)


def test_a_piece_that_one_reader_finds_no_use_for_stays_in_the_ranking():
    def audit(joints):
        pieces = pd.DataFrame({"episode": "e", "piece": [0, 1, 2], "text": "a", "is_leaf": True})
        listed = pd.DataFrame({"episode": "e", "piece": list(joints), "joint": list(joints.values())})
        return SimpleNamespace(pieces=pieces, piece_steps=listed, actions=pieces[:1])

    rows = plans_proxy.ranked({"own": audit({0: 5, 1: 1}), "small": audit({1: 2})}, "piece")
    assert rows[["own", "small"]].to_numpy().tolist() == [[5, 0], [1, 2], [0, 0]]


@pytest.mark.parametrize("hits", [0, 22, 24])
def test_the_share_of_steps_that_agree_has_an_exact_interval(hits):
    (found,) = plans_parts.share(pd.Series([1.0] * hits + [0.0] * (24 - hits))).to_dict("records")
    assert [found["low"], found["high"]] == pytest.approx(stats.binomtest(hits, 24).proportion_ci())


def test_a_thought_is_exchanged_without_its_action_and_counts_only_the_plans_own_words():
    def episode(plan, thought, action):
        text = f"<think>{thought}</think>\nAction: {action}"
        turn = pl.Message("assistant", text, spans=(pl.Span("action", len(text) - len(action), len(text)),))
        opening = [pl.Message("user", "craft a red bed"), pl.Message("user", "Plan?", ("guard",))]
        return pl.Episode(action, (*opening, pl.Message("assistant", plan, ("plan",)), pl.Message("user", "Go."), turn))

    own = episode("craft a red bed from some wool", "craft a red bed from some planks", "get wool")
    other = episode("dig for more sand", "I need sand.", "get sand")
    (turn,) = plans_thinking.with_thought_of(own, other, 0).turns
    assert (turn.reasoning, turn.action) == ("I need sand.", "get wool")
    assert plans_thinking.share_from(own.plan, own, 0) == 2 / 5 and plans_thinking.share_from(other.plan, own, 0) == 0


def test_what_an_action_loses_with_another_plan_or_thought_is_hugging_faces(
    folder, hf, tokenizer, tmp_path, monkeypatch
):
    rooms = ["attic", "cellar", "garage", "garden", "hall", "kitchen"]

    def chat(room, plan, thought):
        said = [f"Task: find the {room}.", "Plan?", f"First walk to the {plan}.", "Continue."]
        said += [f"<think>Walk to the {thought}.</think>\nAction: go {room}", "Nothing.", "Action: look"]
        roles = ["user", "user", "assistant", "user", "assistant", "user", "assistant"]
        tags = [[], ["guard"], ["plan"], ["guard"], [], [], []]
        turns = [{"role": r, "content": text, "tags": tag} for r, text, tag in zip(roles, said, tags, strict=True)]
        turns[4]["spans"] = [{"tag": "action", "start": said[4].index("go "), "end": len(said[4])}]
        return turns

    def nats(room, plan, thought):
        *before, reply = chat(room, plan, thought)[:5]
        lead = reply["content"].removesuffix(f" go {room}")
        lead, action = tokenizer([lead, f" go {room}"], add_special_tokens=False)["input_ids"]
        return plain_logprobs(hf, chat_ids(tokenizer, before) + lead, action)[range(len(action)), action].sum()

    played = pl.read_episodes([{"messages": chat(*[room] * 3), "outcome": "success", "log": []} for room in rooms])
    monkeypatch.setattr(pl, "record", lambda *arguments, **options: played)
    figures = figures_of(run_recipe("paper", tmp_path, "--model", folder, "--env", "errand", "--only", "reasoning"))
    pairs = list(zip(rooms, [*rooms[1:], rooms[0]], strict=True))
    own = np.mean([nats(room, room, room) for room in rooms])
    other_plan = np.mean([nats(room, other, room) for room, other in pairs])
    other_thought = np.mean([nats(room, room, other) for room, other in pairs])
    assert figures["lost_plan"]["yours"] == pytest.approx(own - other_plan, abs=1e-4)
    assert figures["lost_thought"]["yours"] == pytest.approx(own - other_thought, abs=1e-4)
    assert min(abs(own - other_plan), abs(own - other_thought)) > 1e-3
    assert (figures["restated"]["yours"], figures["restated_control"]["yours"]) == (100, 50)
    assert figures["strict_signal"]["yours"] == pytest.approx(mean_distance(tmp_path / "errands/strict", "strip", 1))


@pytest.mark.parametrize("tasks", [[], ["--env", "textcraft", "--no-thinking"]])
@pytest.mark.parametrize("name", ["paper", "companion"])
def test_a_dry_run_prints_the_cost_and_runs_no_model(name, tasks, folder, tmp_path, capsys):
    with counted_passes() as passes:
        run_recipe(name, tmp_path / "out", "--model", folder, "--dry-run", *tasks)
    assert passes == []
    assert not (tmp_path / "out").exists()
    (total,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("in all"))
    assert all(int(count.replace(",", "")) > 0 for count in total.split()[2:])


def test_thinking_is_asked_for_on_as_many_tasks_as_given_and_on_none_of_the_pilots_or_the_probes(
    folder, tmp_path, monkeypatch
):
    priced = []
    with among_recipes():
        from papers import costs
    of_playing = costs.of_playing
    monkeypatch.setattr(costs, "of_playing", lambda *given: priced.append(given[:2]) or of_playing(*given))
    sizes = ["--limit", 2, "--pilot", 1, "--test", 1, "--thinkers", 3, "--only", "reasoning"]
    run_recipe("paper", tmp_path, "--model", folder, "--dry-run", "--env", "textcraft", "--no-thinking", *sizes)
    ((_, tasks),) = (one for one in priced if one[0].thinking)
    assert [task.id for task in tasks] == [task.id for task in pl.textcraft_tasks(3, start=3)]
    for agent, tasks in priced:
        assert {"<think>" in task.reply_format for task in tasks} == {agent.thinking}


def test_the_ladder_measures_each_model_on_the_same_episodes(folder, wider, tmp_path):
    own = tmp_path / "own"
    pl.replay(folder, pl.example_episodes(3), conditions=["strip", "filler", "swap"], steps="near-plan:2", out=own)
    summary = run_recipe("ladder", tmp_path, "--model", folder, "--also", wider, "--beside", own)
    replays = sorted(tmp_path.glob("*/replay"), key=lambda path: wider.name in path.parent.name)
    first, second = (pl.load_run(path).episodes["episode"].tolist() for path in replays)
    assert first == second

    swaps = [line for line in summary["decay"] if line["condition"] == "swap" and line["offset"] == 1]
    assert [line["model"] for line in swaps] == [folder.name, wider.name, f"{folder.name}, other episodes"]
    assert [line["mean"] for line in swaps] == pytest.approx([mean_distance(run, "swap", 1) for run in [*replays, own]])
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
