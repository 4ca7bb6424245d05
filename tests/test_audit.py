"""The context audit: its parts, its numbers against plain passes, and the policy that it derives."""

import json

import numpy as np
import pytest
from helpers import Counting, Scripted, chat_ids, short_episode, step_prefixes, tiny, turn
from test_plans import with_plan_tool

import planlens as pl
from planlens.analyses.audit.results import Audit
from planlens.episodes.parts import parts_of


def test_the_parts_of_an_episode():
    messages = [turn("system", "Rules."), turn("user", "Task: x"), turn("assistant", "THOUGHT: first a.\n ACTION: a")]
    messages += [
        turn("user", "Seen."),
        turn("assistant", "> Think: b now\n> b"),
        turn("user", "More."),
        turn("assistant", "c"),
    ]
    (episode,) = pl.read_episodes({"messages": messages, "tools": [{"name": "f"}]})
    assert [(part.kind, part.step, part.text(episode).strip()) for part in parts_of(episode)] == [
        ("tools", 0, "f"),
        ("system", 0, "Rules."),
        ("task", 0, "Task: x"),
        ("plan", 1, "THOUGHT: first a."),
        ("action", 1, "ACTION: a"),
        ("observation", 1, "Seen."),
        ("thought", 2, "> Think: b now"),
        ("action", 2, "> b"),
        ("observation", 2, "More."),
        ("action", 3, "c"),
    ]


@pytest.fixture(scope="module")
def exact(model):
    return pl.audit(model, pl.example_episodes(2), check="all", progress=False)


def test_checks_are_exact_and_cover_the_top_of_each_step(model, exact, capsys):
    steps = pl.audit(model, pl.example_episodes(2), check=2).steps
    assert "parts of 2 episodes" in capsys.readouterr().err and exact.steps["checked"].all()
    assert steps.sort_values("action_attention").groupby(["episode", "step"]).tail(2)["checked"].all()
    assert 0 < steps["checked"].mean() < 0.9 and steps["need"].notna().all()
    np.testing.assert_allclose(steps["need"][steps["checked"]], exact.steps["need"][steps["checked"]], atol=1e-3)


def test_a_derived_policy_keeps_to_its_tokens_and_goes_through_the_stress_test(model, exact, tmp_path):
    episodes, sizes = pl.example_episodes(2), []
    for tokens in (90, 150, 10_000):
        exact.policy(tokens).save(tmp_path / "mine.json")
        steps = (
            pl.stress(model, episodes, policies=tmp_path / "mine.json").steps.groupby("policy")["prompt_tokens"].mean()
        )
        sizes.append(steps["mine"])
        assert steps["mine"] <= tokens
    assert sizes[0] < sizes[1] < sizes[2] == steps["none"] and sizes[1] > 130
    with pytest.raises(pl.PlanlensError, match="allow more"):
        exact.policy(3)


def test_the_policy_keeps_what_is_needed_most_for_its_tokens(model, exact):
    steps = exact.steps.assign(delta_logprob=-1e-3, control_delta_logprob=-9.0)
    steps.loc[(steps["kind"] == "plan") | ((steps["kind"] == "action") & (steps["age"] <= 2)), "delta_logprob"] = -5
    result = Audit(exact.parts, steps, [], exact.provenance, exact._prompts, model)
    kinds = result.kinds.set_index("kind")
    assert list(kinds["steps_needed"][["plan", "action", "task"]]) == [kinds["oldest"]["plan"], 2, 0]
    wanted = pl.LifetimePolicy(dict.fromkeys(kinds.index, 0) | {"plan": None, "action": 2})
    tokens = (
        pl.stress(model, pl.example_episodes(2), policies=wanted)
        .steps.query("policy == 'derived'")["prompt_tokens"]
        .mean()
    )
    assert {kind: result.policy(tokens).lifetimes[kind] for kind in ("plan", "action", "task")} == {
        "plan": None,
        "action": 2,
        "task": 1,  # at the first step it is the latest message
    }


def test_lifetimes_live_and_with_tool_calls():
    server = Scripted(lambda chat: f"Thought: t{len(server.seen)}\nAction: a")
    policy = pl.LifetimePolicy({"thought": 1, "action": 2, "observation": 0, "plan": 0})
    pl.stress(pl.Agent(server, guard_after=None, system="S"), Counting("a", goal=4), policies=policy)
    assert [m.content for m in server.seen[-1]] == ["S", "Task a.", "Action: a", "Thought: t3\nAction: a", "Count 3."]
    (episode,) = pl.read_episodes(with_plan_tool(beside=True) | {"tools": [{"name": "look"}]})
    kept, tools = pl.LifetimePolicy({"observation": 1, "tools": 0}).apply(episode.messages[:-1], episode.tools)
    assert [m.content for m in kept if m.role == "tool"] == ["", "", "Saved again."] and not tools
    kept, _ = pl.LifetimePolicy({"observation": 1, "action": 1, "plan": 1}).apply(episode.messages[:-1])
    assert kept == [episode.messages[0], *episode.messages[4:6]]
    with pytest.raises(pl.PlanlensError, match="cannot keep 'thoughts'"):
        pl.LifetimePolicy({"thoughts": 1})


def test_tools_calls_and_tags_are_parts_and_text_stays_text(data, tokenizer, tmp_path):
    model = pl.load_model(
        tiny("llama"), tokenizer=tokenizer, template=data / "chat-templates/Qwen-Qwen2.5-7B-Instruct.jinja"
    )
    record = with_plan_tool(beside=True) | {"tools": [{"name": "look", "description": "Looks."}]}
    record["messages"][0] |= {
        "content": "=<b>Task: wash. No knives.",
        "spans": [{"tag": "rule", "start": 16, "end": 26}],
    }
    result = pl.audit(model, [record], check="all")
    assert (
        list(result.kinds["kind"]) == ["tools", "task", "plan", "action", "observation"]
        and (result.steps["control_distance"] > 0).all()
    )
    result.save(tmp_path, policy=result.policy(10_000))
    assert "<b>" not in (tmp_path / "report.html").read_text() and ",'=<b>" in (tmp_path / "parts.csv").read_text()
    assert json.loads((tmp_path / "policy.json").read_text())["format_version"] == 1
    assert list(pl.audit(model, [record], tags="rule").parts["text"]) == ["No knives."]


def test_other_architectures_are_audited_exactly_and_long_episodes_as_far_as_they_fit(tokenizer):
    record = short_episode()
    window = len(chat_ids(tokenizer, step_prefixes(record["messages"])[2])) + 5
    model = pl.load_model(tiny("lfm2", max_position_embeddings=window), tokenizer=tokenizer, backend="nnsight")
    with pytest.raises(pl.PlanlensError, match='check="all"'):
        pl.audit(model, [record])
    with pytest.warns(pl.PlanlensWarning, match="steps beyond the model"):
        steps = pl.audit(model, [record], check="all").steps
    assert steps["step"].max() == 2 and steps["need"].notna().all()
