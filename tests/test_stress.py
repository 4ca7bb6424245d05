"""Context policies, and the stress test's numbers against SciPy and plain Hugging Face."""

import functools

import numpy as np
import pandas as pd
import pytest
from helpers import Counting, Scripted, chat_ids, counted_passes, plain_logprobs, plain_states, short_episode, stripped
from hypothesis import given, strategies as st
from scipy import stats as reference

import planlens as pl
from planlens import stats
from planlens.analyses.stress.sweep import threshold_for
from planlens.policies.built_in import BUILT_IN
from planlens.policies.context import Arm, Budget, PolicyContext, apply_policy


def last_prompt(policy, budget=4, **options):
    server = Scripted(
        lambda chat: {"Plan?": "PLAN"}.get(chat[-1].content, "SUMMARY" if len(chat) == 1 else "Action: up")
    )
    agent = pl.Agent(server, guard_after=1, guard="Plan?", system="SYSTEM")
    result = pl.stress(agent, Counting("a", goal=5), policies=policy, budgets=budget, **options)
    return [m.content.removeprefix("Action: ") for m in server.seen[-1]], result


RECENT, EXCHANGE = ["up", "Count 3.", "up", "Count 4."], ["Plan?", "PLAN", "Continue."]


@pytest.mark.parametrize(
    ("policy", "expected", "reinjections"),
    [
        ("none", ["Task a.", "up", "Count 1.", *EXCHANGE, "up", "Count 2.", *RECENT], 0),
        ("naive", RECENT, 0),
        ("plan_protected", [*EXCHANGE, *RECENT], 2),
        ("plan_evicted", ["Task a.", "up", "Count 1.", "up", "Count 2.", *RECENT], 0),
        ("masking", ["Task a.", "up", "[omitted]", *EXCHANGE, "up", "[omitted]", *RECENT], 0),
        ("summary", ["Summary of the earlier steps: SUMMARY", *RECENT], 0),
    ],
)
def test_what_each_policy_shows(policy, expected, reinjections):
    shown, result = last_prompt(policy)
    assert shown == ["SYSTEM", *expected]
    assert result.outcomes["reinjections"].item() == reinjections
    assert result.steps["plan_shown"].iloc[-1] == ("PLAN" in expected)
    assert len(result.episodes[0].messages) == 15


def test_tokens_count_every_call():
    server = Scripted(lambda chat: "Action: up")
    result = pl.stress(server, Counting("a", goal=6), policies="summary")
    assert result.outcomes["tokens"].item() == sum(
        len(m.content.split()) for chat in server.seen for m in chat
    ) + 2 * len(server.seen)


def test_a_budget_in_tokens_holds_the_whole_prompt():
    assert last_prompt("naive", "7 tokens")[0] == ["SYSTEM", *RECENT[1:]]
    assert last_prompt("naive", "6t")[0] == ["SYSTEM", *RECENT[2:]]
    assert last_prompt("naive", "1 token")[0] == ["SYSTEM", *RECENT[3:]]


def run_policy(policy, history, budget):
    context = PolicyContext(Scripted(None), Arm("it", policy, Budget.of(budget), rate=0.5), seed=0)
    try:
        next(apply_policy(context, 3, history))
    except StopIteration as end:
        return end.value[0].messages


def tool_history(counts):
    history = [pl.Message("system", "S"), pl.Message("user", "task")]
    for step, count in enumerate(counts):
        calls = [{"id": f"{step}-{i}", "name": "f"} for i in range(count)]
        history.append(
            pl.Message("assistant", "plan it", tool_calls=calls, spans=[pl.Span("plan", 0, 4)] * (step == 0))
        )
        history += [pl.Message("tool", "a b", tool_call_id=call["id"]) for call in calls] or [pl.Message("user", "go")]
    return history


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(1, 12), st.sampled_from(["m", "t"]))
def test_no_policy_parts_a_call_from_its_result(counts, size, unit):
    history = tool_history(counts)
    for name in ("naive", "plan_protected", "timer", "plan_evicted", "masking"):
        kept = run_policy(BUILT_IN[name], history, f"{size}{unit}")
        assert [c["id"] for m in kept for c in m.tool_calls] == [m.tool_call_id for m in kept if m.role == "tool"]
        assert kept[0] is history[0] and kept[-1] is history[-1]


def test_a_users_policy_is_checked():
    for policy, message in [
        (lambda history, context: history[-1:], "parts a tool call"),
        (lambda history, context: history[:-1], "parts a tool call"),
        (lambda history, context: None, "must return a list"),
        (lambda history, context: context.gate(history), "give probe="),
    ]:
        with pytest.raises(pl.PlanlensError, match=message):
            run_policy(policy, tool_history([2, 2]), 4)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_policies_that_give_the_same_prompt_share_one_reply(model, batch_size):
    agent = pl.Agent(model, mode="free", temperature=1, max_new_tokens=4, max_steps=3, guard_after=None)
    tasks, options = pl.errand_tasks(2), {"batch_size": batch_size, "budgets": 2}

    def replies(result, policy):
        return [episode.messages for episode in result.episodes if episode.meta["policy"] == policy]

    with counted_passes() as alone:
        whole = pl.stress(agent, tasks, policies=["none"], **options)
    with counted_passes() as twice:
        pl.stress(agent, tasks, policies={"none": "none", "the same": lambda history, context: history}, **options)
    assert twice == alone
    both = pl.stress(agent, tasks, policies=["none", "naive"], **options)
    assert replies(both, "none") == replies(whole, "none")
    assert replies(both, "naive") == replies(pl.stress(agent, tasks, policies=["naive"], **options), "naive")


def keep_last(history, context, count):
    return history[-count:]


def test_a_changed_policy_does_not_resume(tmp_path):
    assert last_prompt({"mine": functools.partial(keep_last, count=2)}, out=tmp_path)[0] == RECENT[2:]
    with pytest.raises(pl.PlanlensError, match="again does not give"):
        last_prompt({"mine": functools.partial(keep_last, count=3)}, out=tmp_path)


@pytest.fixture(scope="module")
def probe(model):
    run = pl.replay(model, pl.record(model, pl.errand_tasks(6, start=100)), conditions=["strip"], layers=[1])
    return pl.fit_probe(run.activations(), run.signal, folds=3)


def test_the_gate_reads_the_naive_context_and_the_timer_matches_it(model, hf, tokenizer, probe, tmp_path):
    tasks, pilot = pl.errand_tasks(24), pl.errand_tasks(8, start=50)
    options = {"policies": "probe_gated,timer", "probe": probe, "pilot": pilot, "rate": 0.5, "out": tmp_path}
    result = pl.stress(model, tasks, **options)
    gated, threshold = result.steps.query("policy == 'probe_gated'"), result.gate["threshold"].item()
    episode = result.episodes[0]
    messages = [m.to_dict() for m in episode.messages]
    for index, line in zip(episode.steps, gated.itertuples(), strict=False):
        naive = messages[:1] + messages[1:index][-4:]
        value = plain_states(hf, chat_ids(tokenizer, naive))[-1, 1] @ probe.weights + probe.bias
        assert line.gate_value == pytest.approx(value, abs=1e-4) and line.gate_fired == (value < threshold)
        assert line.extra_tokens == len(chat_ids(tokenizer, naive))
        assert line.plan_shown == (line.step < 2 or line.gate_fired) and line.reinjected == (
            line.step >= 2 and line.gate_fired
        )
    evicted = result.steps.query("plan_outside_budget").groupby("policy")["reinjected"].mean()
    assert result.outcomes["rate"].max() == evicted["probe_gated"] == result.gate["rate_when_evicted"].item()
    assert 0.1 < evicted["probe_gated"] < 0.9 and evicted["timer"] == pytest.approx(evicted["probe_gated"], abs=0.12)
    assert result.gate["firing_rate"].item() == pytest.approx(0.5, abs=0.15)
    pd.testing.assert_frame_equal(pl.load_stress(tmp_path).summary, result.summary)
    pd.testing.assert_frame_equal(pl.stress(model, tasks, **options).steps, result.steps)


def test_the_calls_of_the_gate_and_the_guard_are_billed_with_the_cache_like_any_other(model, tokenizer, probe):
    agent = pl.Agent(model, mode="free", guard_after=1, max_steps=3, max_new_tokens=3, plan_tokens=3)
    options = {"policies": "probe_gated", "probe": probe, "threshold": -1e9, "budgets": 2, "cached_price": 0.25}
    result = pl.stress(agent, pl.textcraft_tasks(1), **options)
    (episode,) = result.episodes
    messages = [m.to_dict() for m in episode.messages]
    first, *later = (chat_ids(tokenizer, messages[:1] + messages[1:index][-2:]) for index in episode.steps)
    guard = chat_ids(tokenizer, messages[:5])
    assert len(later) == 2 and "plan" in episode.messages[5].tags
    # The gate never fires, so each step after the plan sends again the very prompt that the gate has read.
    pairs = [(guard, first), (later[0], guard), (later[0], later[0]), (later[1], later[0]), (later[1], later[1])]
    cached = sum(np.cumprod([a == b for a, b in zip(*pair, strict=False)]).sum() for pair in pairs)
    line = result.outcomes.iloc[0]
    assert line["tokens"] - line["uncached_tokens"] == cached > 4 * len(first) / 2
    assert line["cost"] == pytest.approx(line["tokens"] - 0.75 * cached)


def test_a_gate_that_misses_the_rate_of_its_pilot_is_reported(model, probe, tmp_path):
    episodes = pl.example_episodes(6)
    short = [e.with_messages(e.messages[: e.steps[2] + 1]) for e in episodes[:2]]
    options = {"policies": "probe_gated", "probe": probe, "pilot": short, "rate": 0.5, "out": tmp_path}
    with pytest.warns(pl.PlanlensWarning, match="where 50% was asked for: give more pilot tasks"):
        result = pl.stress(model, episodes[2:], **options)
    assert abs(result.steps["gate_fired"].dropna().astype(bool).mean() - 0.5) > 0.15
    assert pl.load_stress(tmp_path).notes == result.notes


def test_a_gate_that_hardly_chooses_and_mistakes_with_one(model, probe):
    tasks = pl.errand_tasks(2)
    with pytest.warns(pl.PlanlensWarning, match="fired on 100%"):
        pl.stress(model, tasks, policies="probe_gated", probe=probe, threshold=1e9)
    for options, message in [
        ({"probe": probe}, "pilot"),
        ({"probe": probe, "pilot": tasks[:1]}, "both the pilot and the test"),
        ({"policies": "probe_gated"}, "needs a probe"),
        ({"policies": "naiv"}, "unknown policy"),
        ({"policies": [lambda history, context: history]}, "name this policy"),
        ({"budgets": [4, 0]}, "cannot read the budget"),
    ]:
        with pytest.raises(pl.PlanlensError, match=message):
            pl.stress(model, tasks, **options)


def test_equal_values_stay_on_one_side_of_the_threshold():
    values = np.r_[np.full(4, 1.0) + np.arange(4) * 1e-7, np.arange(2, 8)]
    assert threshold_for(values, 0.3) == pytest.approx(1.5)
    assert (values < threshold_for(values, 0)).sum() == 0 and (values < threshold_for(values, 1)).all()


class Lucky(Counting):
    """Won if the agent still sees its task at the end, or by the luck of the seed."""

    def reset(self, seed):
        self.luck = np.random.default_rng(seed).random()
        return super().reset(seed)

    def step(self, action):
        self.wins = self.luck < 0.7 if action == "sees" else 0.55 < self.luck < 0.8
        return super().step(action)


@pytest.mark.parametrize("runs", [1, 3])
def test_the_paired_tests_agree_with_scipy(runs, tmp_path):
    server = Scripted(lambda chat: f"Action: {'sees' if 'Task' in chat[1].content else 'lost'}")
    tasks = [Lucky(f"=t<b>{i}", goal=4) for i in range(12)]
    result = pl.stress(server, tasks, policies="none,naive,plan_protected", budgets=[2, 50], runs=runs, out=tmp_path)
    table = result.compare()
    assert list(zip(table["policy"], table["budget"], strict=True)) == [
        (p, f"{b} messages") for b in (2, 50) for p in ("none", "plan_protected")
    ]
    means = result.outcomes.query("budget != '50 messages'").pivot_table("success", "environment", "policy")
    a, b = means["none"].to_numpy(), means["naive"].to_numpy()
    exact = reference.permutation_test((a - b,), np.mean, permutation_type="samples", n_resamples=np.inf).pvalue
    line = table.iloc[0]
    assert exact < 0.5 and line["p"] == pytest.approx(exact) and line["p_holm"] == pytest.approx(min(1, 4 * exact))
    assert line["low"] < line["difference"] == pytest.approx((a - b).mean()) and list(table["p"][1:]) == [1, 1, 1]
    if runs == 1:
        assert line["p_mcnemar"] == pytest.approx(reference.binomtest(int((a > b).sum()), int((a != b).sum())).pvalue)
        interval = reference.binomtest(int(a.sum()), 12).proportion_ci(method="exact")
        assert list(result.summary.iloc[0][["low", "high"]]) == pytest.approx(list(interval))
    else:
        assert table["p_mcnemar"].isna().all()
    assert "\n'=t<b>0," in (tmp_path / "outcomes.csv").read_text()


def test_many_flips_and_holm():
    values = np.random.default_rng(0).normal(0.3, 1, 40)
    theirs = reference.permutation_test((values,), np.mean, permutation_type="samples", n_resamples=50_000, rng=0)
    assert stats.sign_flip(values, 0) == pytest.approx(theirs.pvalue, abs=0.015)
    np.testing.assert_allclose(stats.holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6])), [0.09, np.nan, 0.04, 0.09, 0.6])


def test_the_offline_test_against_plain_passes(model, hf, tokenizer, tmp_path):
    records = [short_episode("a"), short_episode("b", "Heat the egg.")]
    result = pl.stress(model, records, policies="naive,plan_protected,plan_evicted", out=tmp_path)
    *history, reply = records[1]["messages"]
    ids = tokenizer(reply["content"], add_special_tokens=False)["input_ids"]
    contexts = {"none": history, "naive": history[:1] + history[-4:], "plan_protected": history[:1] + history[4:]}
    contexts["plan_evicted"] = stripped(history)
    plain = {
        k: plain_logprobs(hf, chat_ids(tokenizer, m), ids)[range(len(ids)), ids].sum() for k, m in contexts.items()
    }
    last = result.steps.query("episode == 'b' and step == 3").set_index("policy")
    for name, value in plain.items():
        assert list(last.loc[name, ["logprob", "delta_logprob"]]) == pytest.approx(
            [value, value - plain["none"]], abs=1e-3
        )
    naive = result.steps.query("policy == 'naive'")["delta_logprob"].mean()
    assert naive and pl.load_stress(tmp_path).summary["delta_logprob"][1] == pytest.approx(naive)


def test_a_dry_run_loads_nothing_and_is_near_the_truth(folder, model):
    lazy, tasks = pl.load_model(folder, lazy=True), pl.errand_tasks(12)
    cost = pl.dry_run_stress(lazy, tasks, policies="none,naive")
    steps = pl.stress(model, tasks, policies="none,naive").steps.groupby("policy", sort=False)
    assert not lazy._is_ready and list(cost["calls"]) == [60, 60]
    np.testing.assert_allclose(cost["prompt_tokens"], steps["prompt_tokens"].sum(), rtol=0.05)
    assert list(pl.dry_run_stress(lazy, [short_episode()], policies="naive")["calls"]) == [4, 4]


KEEP = 1


def by_constant(history, context):
    return history[-KEEP:]


class Window:
    def __init__(self, count):
        self.count = count

    def keep(self, history, context):
        return history[-self.count :]


def test_what_a_policy_a_companion_or_a_task_depends_on_decides_whether_it_resumes(tmp_path, monkeypatch):
    def constant(count):
        monkeypatch.setitem(globals(), "KEEP", count)
        return {"policies": by_constant}

    changes = [
        constant,
        lambda n: {"policies": Window(n).keep},
        lambda n: {"policies": {"mine": functools.partial(keep_last, count=np.int64(n))}},
        lambda n: {"companion": pl.Companion(pl.Cascade(pl.RepetitionMonitor(n), pl.StepLimit(0)))},
        lambda n: {"goal": n},
    ]
    for index, change in enumerate(changes):

        def run(n, change=change, out=tmp_path / str(index)):
            given = change(n)
            agent = pl.Agent(Scripted(lambda chat: "Action: up"), companion=given.get("companion"))
            pl.stress(agent, Counting("a", given.get("goal", 2)), policies=given.get("policies", "naive"), out=out)
            return len(agent.model.seen)

        first_run_calls = run(1)
        resumed_calls = run(1)
        assert first_run_calls > 0
        assert resumed_calls == 0
        with pytest.raises(pl.PlanlensError, match="different run"):
            run(2)


def test_the_plan_comes_back_before_messages_that_a_policy_copied():
    def copying(history, context):
        opening, _, recent = context.split(history)
        return context.with_plan([message.to_dict() for message in opening + recent])

    assert last_prompt(copying)[0] == ["SYSTEM", *EXCHANGE, *RECENT]


def test_built_in_policies_under_other_names(model, probe):
    policies = {"full": "none", "gate": "probe_gated", "clock": "timer"}
    summary = pl.stress(model, [short_episode()], policies=policies, probe=probe, threshold=1e9).summary
    assert list(summary["delta_logprob"][:2]) == pytest.approx([0, 0], abs=1e-4) and list(summary["reinjections"]) == [
        0,
        0,
        1,
        1,
    ]


def test_the_plot_by_step_leaves_out_the_steps_that_are_not_marked(monkeypatch):
    class Marked(Counting):
        def step(self, action):
            return pl.Observation("Go.", done=bool(action), info={"correct": True} if self.id == "a" else {})

    figures = {}
    monkeypatch.setattr(pl.Report, "figure", lambda report, name, ax, caption: figures.update({name: ax}))
    result = pl.stress(Scripted(lambda chat: "Action: up"), [Marked("a"), Marked("b")], policies="none")
    result.report()
    assert result.summary["step_accuracy"].item() == 1
    assert list(figures["steps"].lines[0].get_ydata()) == [1]
