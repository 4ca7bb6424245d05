import json
import re

import pytest
from helpers import assert_distances, chat_ids, grid, plain_distances, short_episode, stripped, turn

import planlens as pl
from planlens.conditions import BUILT_IN
from planlens.conditions.context import Context

PLAN = "Open the drawer, take the mug, then wash it at the sink."


def after(name, content, **fields):
    """What a condition makes of one later turn."""
    record = short_episode(plan=PLAN)
    record["messages"][0]["content"] = "Reason inside <think> and </think>."
    record["messages"][7] |= {"content": content, **fields}
    episode = BUILT_IN[name](pl.read_episodes(record)[0], Context(None, None, None))
    assert episode.messages[0].content == "Reason inside <think> and </think>."
    assert (episode.plan is None) == (name in ("strict_strip", "redact"))
    return episode.messages[episode.steps[1]]


@pytest.mark.parametrize("name", ["strict_strip", "no_reasoning", "redact", "no_restatement"])
@pytest.mark.parametrize(
    ("content", "left"),
    [
        ("<think>\nhm\n</think>\n\ngo", "go"),
        ("hm, so\n</think>\ngo", "go"),
        ("<think>hm\nAction: go", "Action: go"),
        ("<think>hm <tool_call>go</tool_call>", "<tool_call>go</tool_call>"),
        ("<think>cut off", ""),
        ("<think>a</think>go <think>b</think> on", "go on"),
        ("Result:\n<think>a</think>\ngo", "Result:\ngo"),
        ("go", "go"),
    ],
)
def test_reasoning_goes_and_the_action_stays(name, content, left):
    message = after(name, content, reasoning="more")
    assert (message.content, message.reasoning) == (left, "")


@pytest.mark.parametrize(
    ("content", "left"),
    [
        ("Thought: I will take the mug and wash it at the sink.\nAction: take mug", "Action: take mug"),
        (
            "Thought: It is dark here. Next take the mug to the sink.\nAction: go",
            "Thought: It is dark here.\nAction: go",
        ),
        ("Take the mug, wash it, sink.\nopen drawer", "open drawer"),
        ("Action: take the mug from the drawer to the sink", None),
        ("take the mug from the drawer to the sink", None),
        ("Thought: The mug is chipped and the light is poor.\nAction: go", None),
    ],
)
def test_redact_removes_restatements_and_never_the_action(content, left):
    assert after("redact", content).content == after("no_restatement", content).content == (left or content)
    assert after("strict_strip", content).content == content


def test_a_plan_inside_a_think_block_stays_in_the_control():
    chat = [
        turn("user", "x"),
        turn("assistant", "<think>\nHm. Plan: a, b. So a.\n</think>\ngo"),
        turn("assistant", "b"),
    ]
    episode, context = pl.mark_plan(pl.read_episodes(chat)[0], "regex:a, b"), Context(None, None, None)
    assert BUILT_IN["no_reasoning"](episode, context).messages[1].content == "<think>a, b</think>\ngo"
    assert BUILT_IN["strict_strip"](episode, context).messages[1].content == "go"


def test_strict_strip_and_its_control_equal_a_plain_loop(model, hf, tokenizer):
    bare = short_episode()["messages"]
    thinking = [
        m | {"content": "<think>mug first</think>" * (i in (2, 7, 9)) + m["content"]} for i, m in enumerate(bare)
    ]
    run = pl.replay(model, {"id": "a", "messages": thinking}, conditions=["strict_strip", "no_reasoning"])
    control = run.compare("no_reasoning", "strict_strip")
    for table, name, a in [(run.signal, "strict_strip", thinking), (control, "no_reasoning vs strict_strip", bare)]:
        assert_distances(
            grid(table, "a", name), plain_distances(hf, a, stripped(bare), lambda m: chat_ids(tokenizer, m))
        )


def test_the_user_is_told_when_the_template_drops_reasoning_by_itself(data, hf, tokenizer):
    template = data / "chat-templates/deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja"
    model, record = pl.load_model(hf, tokenizer=tokenizer, template=template), short_episode()
    record["messages"][2]["reasoning_content"] = "mug first"
    with pytest.warns(pl.PlanlensWarning, match="drops earlier reasoning.*keep_reasoning=True"):
        run = pl.replay(model, record, conditions=["strip", "strict_strip"])
    with pytest.raises(pl.PlanlensError, match="differ in no token"):
        run.compare("strip", "strict_strip")
    kept = pl.replay(model, record, conditions=["strip", "strict_strip"], keep_reasoning=True)
    assert kept.notes == [] and kept.compare("strip", "strict_strip").query("step > 0")["distance"].min() > 0


def test_real_reasoning_episodes(data):
    path = data / "transcripts/reasoning/webdancer_think_12.jsonl"
    episodes = pl.read_episodes(path)
    assert len({episode.task for episode in episodes}) == 12  # their "task" field names the benchmark
    for episode, line in zip(episodes, path.read_text().splitlines(), strict=True):
        turns = [m["content"] for m in json.loads(line)["messages"] if m["role"] == "assistant"]
        strict = BUILT_IN["strict_strip"](pl.mark_plan(episode, "step:1"), Context(None, None, None))
        assert [strict.messages[i].content for i in strict.steps] == [
            re.sub(r"(?s).*</think>\s*", "", t) for t in turns
        ]


def test_instructions_that_quote_the_tags_are_not_taken_for_dropped_reasoning(model):
    record = short_episode()
    record["messages"][1]["content"] += " Write <think> a </think>, act, then <think> b </think>."
    assert pl.replay(model, record, conditions=["strip"]).notes == []
