"""Training the probe companion and comparing companions, against scikit-learn and SciPy."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import Counting, Scripted, chat_ids, counted_passes, looping_episodes, plain_states, turn
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, cohen_kappa_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import planlens as pl
from planlens.analyses.companions.labels import by_rule


def episode_of(actions, **meta):
    return pl.Episode("e", [m for action in actions for m in (turn("user", "o"), turn("assistant", action))], meta)


def test_the_two_rules():
    assert list(by_rule(episode_of("abAcadA"), "loop")) == [0, 0, 0, 0, 1, 0, 1]
    soon = [
        ("abcdaeafgh", {"outcome": "halted"}, [0, 0, 0, 1, 1, 1]),
        ("abcdaea", {"result": False}, [0, 0, 0, 1]),
        ("abcde", {"result": True}, [0] * 5),
        ("abcde", {}, [0, 0]),
    ]
    for actions, meta, expected in soon:
        np.testing.assert_array_equal(
            by_rule(episode_of(actions, **meta), "soon"), expected + [np.nan] * (len(actions) - len(expected))
        )


def test_the_rule_on_real_loops_against_a_plain_count(data):
    file = data / "loops/knowagent_alfworld_llama-2-13b_D0.jsonl"
    episodes, plain = pl.read_episodes(file), []
    for text in pd.read_json(file, lines=True)["traj"]:
        actions = [
            line[2:].strip() for line in text.split("\n") if re.match(r"> (?!Think|ActionPath)\S", line, re.IGNORECASE)
        ]
        plain.append(sum(actions[:i].count(action) >= 2 for i, action in enumerate(actions)))
    ours = [by_rule(episode, "loop").sum() for episode in episodes]
    assert np.mean(np.equal(ours, plain)) > 0.97 and 0.04 < sum(ours) / sum(len(e.turns) for e in episodes) < 0.08


@pytest.fixture(scope="module")
def training(model):
    return pl.train_companion(model, looping_episodes(), layers=[0, 2], window=3, false_alarm_rate=0.1)


def test_the_order_of_the_episodes_changes_no_fold_or_score(model, training):
    backwards = pl.train_companion(model, looping_episodes()[::-1], layers=[0, 2], window=3, false_alarm_rate=0.1)
    ours, theirs = (
        result.predictions.set_index(["episode", "step"])["fold"].sort_index() for result in (training, backwards)
    )
    assert theirs.equals(ours)
    columns = ["value", "low", "high"]
    np.testing.assert_allclose(backwards.scores[columns], training.scores[columns], atol=1e-3)


def test_the_scores_agree_with_scikit_learn(training):
    rows = training.predictions
    assert (rows.groupby("episode")["fold"].nunique() == 1).all() and training.score("auroc", "repeated action") == 1
    for name in ("probe", "step index", "repeated reply"):
        assert training.score("auroc", name) == pytest.approx(roc_auc_score(rows["label"], rows[name]))
        assert training.score("auprc", name) == pytest.approx(average_precision_score(rows["label"], rows[name]))
        mixed = [some for _, some in rows.groupby("step") if some["label"].nunique() == 2]
        pairs = [some["label"].sum() * (~some["label"]).sum() for some in mixed]
        within = np.average([roc_auc_score(some["label"], some[name]) for some in mixed], weights=pairs)
        assert training.score("auroc_within_step", name) == pytest.approx(within)
    quiet = rows[~rows["label"]]
    cuts = {fold: np.sort(quiet["probe"][quiet["fold"] != fold]) for fold in range(5)}
    alarms = rows[rows["probe"] > rows["fold"].map(lambda fold: cuts[fold][-1 - len(cuts[fold]) // 10])]
    lead = (
        rows[rows["label"]].groupby("episode")["step"].min() - alarms[alarms["label"]].groupby("episode")["step"].min()
    )
    assert training.score("false_alarms_per_episode") == pytest.approx((~alarms["label"]).sum() / 24)
    assert (training.score("lead_time"), training.score("caught")) == pytest.approx((lead.mean(), lead.notna().mean()))


def test_a_saved_probe_scans_with_the_states_that_trained_it(training, model, hf, tokenizer, tmp_path):
    training.probe.save(tmp_path / "probe.safetensors")
    monitor, episodes = pl.ProbeMonitor(tmp_path / "probe.safetensors", false_alarm_rate=0.2), looping_episodes()
    table = pl.scan(monitor, episodes, model=model)
    messages = [m.to_dict() for m in episodes[0].messages]
    ids = chat_ids(tokenizer, messages[:3]) + tokenizer(messages[3]["content"])["input_ids"]
    state = plain_states(hf, ids)[-3:, training.probe.layer].mean(0)
    assert table["score"][1] == pytest.approx(training.probe.probability(state)[0], abs=1e-4)
    assert np.mean(np.array(training.probe.training["quiet_scores"]) > monitor.threshold) == pytest.approx(
        0.2, abs=0.01
    )


def test_the_combination_is_scikit_learns_regression_on_the_monitors_scores(training, model):
    episodes = looping_episodes()[:2]
    names = list(training.combination().weights)
    plain = make_pipeline(StandardScaler(), LogisticRegression())
    plain.fit(training.predictions[names], training.predictions["label"])
    rows = training.predictions[training.predictions["episode"].isin(["e0", "e1"])]
    rows = rows.assign(probe=pl.scan(pl.ProbeMonitor(training.probe), episodes, model=model)["score"].to_numpy())
    found = pl.scan(training.combination(), episodes, model=model)["score"]
    np.testing.assert_allclose(found, plain.predict_proba(rows[names])[:, 1], atol=1e-4)


def test_labels_from_a_model_a_file_and_a_rule_are_compared(training, model, tmp_path):
    judge = Scripted(
        lambda chat: (
            "LOOPING" if chat[0].content.count("shelf") > 1 else "?" if "pantry" in chat[0].content else "ON_TRACK"
        )
    )
    file = tmp_path / "labels.csv"
    file.write_text("episode;step;label\ne0;0;ON_TRACK\ne0;1;true\ne1;2;\n", encoding="utf-8-sig")
    result = pl.train_companion(
        model,
        looping_episodes(),
        labels=[pl.LLMMonitor(judge, every=1), "loop", file],
        states=training.states,
        window=3,
        layers=[2],
    )
    both = result.labels.dropna(subset="model-labelled")
    assert 0 < len(result.predictions) == len(both) < len(result.labels) and "model-labelled" in result.description
    assert result.agreement["kappa"][0] == pytest.approx(cohen_kappa_score(both["model-labelled"], both["loop"]))
    assert list(result.labels["user"].dropna()) == [0, 1]
    for text, message in [
        ("e0,9,1", "row 1: there is no step 9"),
        ("e0,0,maybe", "cannot read the label"),
        ("e0,0,1", "too few"),
    ]:
        file.write_text(f"episode,step,label\n{text}\n")
        with pytest.raises(pl.PlanlensError, match=message):
            pl.train_companion(model, looping_episodes(), labels=file)


def test_a_training_that_fails_or_resumes_keeps_a_models_labels(model, tmp_path):
    episodes = looping_episodes(6)
    scores = pl.scan(pl.LLMMonitor(every=1, mode="choice"), episodes, model=model)["score"]
    judge = pl.LLMMonitor(every=1, mode="choice", threshold=float(scores.median()))
    options = {"labels": judge, "layers": [1], "out": tmp_path}
    with pytest.raises(pl.PlanlensError, match="too few of one class"):
        pl.train_companion(model, episodes, folds=99, **options)
    with counted_passes() as passes, pytest.raises(pl.PlanlensError, match="too few of one class"):
        pl.train_companion(model, episodes, folds=99, **options)
    assert passes == []
    first = pl.train_companion(model, episodes, folds=3, **options)
    with counted_passes() as passes:
        resumed = pl.train_companion(model, episodes, folds=3, **options)
    assert passes == [] and resumed.labels.equals(first.labels)
    assert list(first.labels["model-labelled"]) == list(scores > scores.median())


def test_the_suite_can_be_solved_and_not_by_repeating():
    tasks = pl.companion_tasks(12)
    assert {e.meta["outcome"] for e in pl.record(pl.Agent(mode="expert"), tasks)} == {"success"}
    for task in tasks:
        task.reset(0)
        assert not any(task.step(task.solution()[0]).done for _ in range(10)) or task.meta["task_type"] == "drift_prone"


class Swayed(Counting):
    """Guidance rescues the first kind of task, and harms the second."""

    def __init__(self, number):
        super().__init__(str(number), goal=4)
        self.meta, self.lucky = {"task_type": "ab"[number % 2]}, number < 4

    def reset(self, seed):
        self.guided = False
        return super().reset(seed)

    def step(self, action):
        self.guided |= action == "new"
        self.wins = self.lucky or self.guided == (self.meta["task_type"] == "a")
        return super().step(action)

    def solution(self):
        return list("wxyz")


@pytest.mark.parametrize("sharp", [True, False])
def test_a_comparison_counts_harm_and_uses_only_a_judge_that_passes(sharp, tmp_path):
    server = Scripted(lambda chat: f"Action: {'new' if 'repeating' in chat[-1].content else 'old'}")
    judge = Scripted(lambda chat: str(len({*re.findall("Agent: .*", chat[0].content)}) if sharp else 5))
    arms, agent = {"text": pl.Companion(pl.RepetitionMonitor())}, pl.Agent(server, guard_after=None)
    result = pl.compare_companions(agent, map(Swayed, range(18)), arms, random_like="text", judge=judge, out=tmp_path)
    summary, effects = result.summary.set_index("arm"), result.effects.set_index(["arm", "task_type", "measure"])
    assert list(summary.loc["text", ["rescued", "harmed", "interventions"]]) == [7, 7, 1]
    assert summary["interventions"]["random"] == pytest.approx(1, abs=0.5)
    assert result.helps("text") == ["a"] and result.helps("text", "looping") == ["a", "b"]
    a, b = (result.outcomes.query(f"arm == '{arm}' and task_type == 'a'")["success"] for arm in ("text", "none"))
    line = effects.loc["text", "a", "success"]
    assert line["d"] == pytest.approx((a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2))
    assert line["withheld"] == "this interval needs at least 10 tasks"
    assert line["withheld"] in (tmp_path / "report.html").read_text()
    overall = effects.loc["text", "all", "success"]
    assert overall["low"] < overall["d"] < overall["high"]
    assert stats.nct.sf(stats.t.ppf(0.975, 17), 17, result.smallest_effect * np.sqrt(18)) == pytest.approx(0.8)
    assert result.judge["passed"] == sharp == ("quality" in summary)
