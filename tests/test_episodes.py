import json
import re

import pytest
from helpers import short_episode, turn

import planlens as pl


def one(*messages, **fields):
    return pl.read_episodes([{"id": "e", "messages": list(messages), **fields}])[0]


def contents(episode):
    return [message.content for message in episode.messages]


def react(first):
    return one(turn("user", "Task: x"), turn("assistant", first), turn("user", "seen"), turn("assistant", "Action: b"))


def test_steps_and_offsets_of_a_guard_exchange():
    episode = pl.read_episodes(short_episode())[0]
    assert (episode.steps, episode.offsets) == ([2, 7, 9, 11], [-1, 1, 2, 3])
    assert contents(episode.without_plan())[3:5] == ["You see a drawer.", "open drawer"]


@pytest.mark.parametrize(
    ("text", "plan", "rest"),
    [
        ("THOUGHT: find it.\n ACTION: go", "find it.", "ACTION: go"),
        ("Thought 1: one\ntwo\nAction 1: Search[x]", "one\ntwo", "Action 1: Search[x]"),
        ("Thought: find it. Action: go", "find it.", "Action: go"),
        ("<think>\nfind it\n</think>\n\ngo", "find it", "go"),
        ("THOUGHT: list them.\n\n```bash\nls\n```", "list them.", "```bash\nls\n```"),
        ("Thought: ask.\n<tool_call>x</tool_call>", "ask.", "<tool_call>x</tool_call>"),
        ("Hello.\n**Plan:** a, b\nAction: a", "a, b", "Hello.\nAction: a"),
    ],
)
def test_a_first_thought_is_a_span_and_goes_with_its_label(text, plan, rest):
    episode = react(text)
    assert (episode.plan, episode.offsets) == (plan, [0, 1])
    assert episode.without_plan().messages[1].content == rest


@pytest.mark.parametrize("text", ["Action: go", "Thought:\nAction: go", "<think>\n\n</think>\n\ngo", "I thought: no"])
def test_no_thought_is_no_plan(text):
    assert react(text).plan is None
    with pytest.raises(pl.PlanlensError, match=r"no plan found.*--plan"):
        pl.mark_plan(react(text))


def test_a_turn_that_only_thinks_is_an_exchange_with_its_ok():
    episode = one(turn("user", "x"), turn("assistant", "think: a, b"), turn("user", "OK."), turn("assistant", "a"))
    assert episode.offsets == [1]
    assert contents(episode.without_plan()) == ["x", "a"]


def test_a_plan_in_a_reasoning_field():
    episode = one(turn("user", "x"), turn("assistant", "a") | {"reasoning_content": "first a"}, turn("assistant", "b"))
    assert (episode.plan, contents(episode.without_plan())) == ("first a", ["x", "a", "b"])


def test_naming_the_plan():
    episode = one(
        turn("user", "Answer as Goal: text"),
        turn("assistant", "Thought: t0\nAction: a"),
        turn("user", "seen"),
        turn("assistant", "Goal: reach b\nAction: b"),
        turn("assistant", "Thought: t2\nAction: c"),
    )
    assert pl.mark_plan(episode, "step:2").plan == pl.mark_plan(episode, 2).plan == "t2"
    assert pl.mark_plan(episode, "regex:Goal: (.*)").plan == "reach b"
    assert pl.mark_plan(episode, re.compile("GOAL: .*", re.I)).plan == "Goal: reach b"
    assert pl.mark_plan(pl.mark_plan(episode, 2), "first-thought").plan == "t0"
    for bad, message in [
        ("plan", "use tag:NAME"),
        ("regex:(", "no regular expression"),
        ("step:9", "no plan found"),
        ("tag:plan", "no plan found"),
    ]:
        with pytest.raises(pl.PlanlensError, match=message):
            pl.mark_plan(episode, bad)


def test_another_tag_is_tested_like_a_plan_and_the_guard_exchange_stays():
    record = short_episode()
    record["messages"][0] |= {
        "content": "Be kind. No knives. Be quick.",
        "spans": [{"tag": "rule", "start": 9, "end": 19}],
    }
    episode = pl.mark_plan(pl.read_episodes(record)[0], "tag:rule")
    assert (episode.plan, episode.offsets) == ("No knives.", [1, 2, 3, 4])
    assert contents(episode.without_plan()) == ["Be kind. Be quick.", *contents(episode)[1:]]


def test_moving_the_plan_into_a_guard():
    moved = pl.move_plan_to_guard(react("Thought: a then b\nAction: a"), after=1, request="Plan?")
    assert contents(moved) == ["Task: x", "Action: a", "seen", "Plan?", "a then b", "Continue.", "Action: b"]
    assert moved.offsets == [-1, 1]
    with pytest.raises(pl.PlanlensError, match="none would follow"):
        pl.move_plan_to_guard(moved, after=2)
    with pytest.raises(pl.PlanlensError, match="had not happened yet"):
        pl.move_plan_to_guard(moved, after=0)


def test_a_plan_call_takes_its_result_with_it():
    call = {"id": "1", "function": {"name": "todo", "arguments": '{"a": 1}'}}
    episode = one(
        turn("user", "x"),
        turn("assistant", "", "plan") | {"tool_calls": [call]},
        turn("tool", "saved") | {"tool_call_id": "1"},
        turn("assistant", "a") | {"tool_calls": [call]},
        turn("tool", "again") | {"tool_call_id": "1"},
    )
    assert contents(episode.without_plan()) == ["x", "a", "again"]


def test_other_spans_follow_their_text():
    spans = [{"tag": "plan", "start": 0, "end": 4}, {"tag": "action", "start": 5, "end": 7}]
    episode = one(turn("user", "x"), turn("assistant", "a, b\ngo") | {"spans": spans})
    assert episode.with_plan("much longer").texts("action") == episode.without_plan().texts("action") == ["go"]


def test_real_sharegpt_files(data):
    paths = sorted((data / "transcripts/sharegpt").glob("*.json"))
    records = [record for path in paths for record in json.loads(path.read_text())]
    episodes = pl.read_episodes(paths)
    assert [e.id for e in episodes] == [record["id"] for record in records]
    for episode, record in zip(episodes, records, strict=True):
        turns = record["conversations"]
        assert len(episode.steps) == sum(t["from"] == "gpt" for t in turns) - 1
        assert episode.task == turns[2]["value"].split("Your task is to: ")[1]
        if turns[3]["value"].startswith("THOUGHT"):
            thought, action = turns[3]["value"].removeprefix("THOUGHT:").split("ACTION:")
            assert episode.plan == thought.strip()
            assert episode.without_plan().messages[3].content == "ACTION:" + action


def test_a_canned_acknowledgement_is_setup_and_an_answer_that_starts_with_ok_is_a_step():
    def steps(first):
        turns = [("human", "rules"), ("gpt", first), ("human", "task"), ("gpt", "go")]
        return len(pl.read_episodes({"conversations": [{"from": f, "value": v} for f, v in turns]})[0].steps)

    assert (steps("OK."), steps("OK. I'll follow your instructions."), steps("OK, go to desk 1")) == (1, 1, 2)


LINES = [json.dumps(short_episode(name, "Café first.")) for name in "ab"]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (turn("narrator", "x"), "unknown role 'narrator'"),
        (turn("user", "x") | {"spans": [{"tag": "plan", "start": 0, "end": 9}]}, "does not lie within"),
        ({"role": "user", "text": "x"}, 'needs "content"'),
    ],
)
def test_a_malformed_episode_is_named_and_left_out(tmp_path, message, complaint):
    path = tmp_path / "log.jsonl"
    path.write_text(LINES[0] + "\n" + json.dumps({"id": "bad", "messages": [message]}))
    with pytest.warns(pl.PlanlensWarning, match=f"'bad'.*log.jsonl, line 2: message 0: .*{complaint}"):
        assert [e.id for e in pl.read_episodes(path)] == ["a"]


def test_repeated_ids_are_told_apart():
    with pytest.warns(pl.PlanlensWarning, match="renamed"):
        episodes = pl.read_episodes([short_episode(name) for name in (1, "1", "1#2")])
    assert [e.id for e in episodes] == ["1", "1#2", "1#2#2"]
