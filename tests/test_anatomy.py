"""Who said what: each step's request, reasoning, action and result, and all that looks them up."""

import json

import numpy as np
import pytest
from helpers import chat_ids, plain_logprobs, turn
from hypothesis import given, strategies as st
from typer.testing import CliRunner

import planlens as pl
from planlens.cli import app
from planlens.episodes.anatomy import Anatomy
from planlens.episodes.parts import parts_of

NEW_JOB = "New job: do not delete anything."


def call(name, number=0, remark="", **arguments):
    return {
        "role": "assistant",
        "content": remark,
        "tool_calls": [{"id": f"c{number}", "name": name, "args": arguments}],
    }


def result(text, number=0, **more):
    return {"role": "tool", "content": text, "tool_call_id": f"c{number}", **more}


def work(numbers):
    return [m for n in numbers for m in (call("ls", n, path=f"d{n}"), result(f"file {n} " * 20, n))]


def two_jobs():
    first = [turn("user", "Delete the old logs."), *work(range(2)), turn("assistant", "They are gone.")]
    return [*first, turn("user", NEW_JOB), *work(range(2, 6))]


def episode_of(*messages):
    return pl.Episode("run", messages)


REPLIES = {
    "think tags": (turn("assistant", "<think>\nI need a list.\n</think>\n\nls"), "I need a list.", "ls"),
    "a reasoning field": (turn("assistant", "Action: ls") | {"reasoning": "I need a list."}, "I need a list.", "ls"),
    "ReAct": (turn("assistant", "Thought 2: I need a list.\nAction 2: ls"), "I need a list.", "ls"),
    "capitals": (turn("assistant", "THOUGHT: I need a list.\n ACTION: ls"), "I need a list.", "ls"),
    "an input": (
        turn("assistant", "Action: find\nAction Input: mugs\nObservation: no"),
        "",
        "find\nAction Input: mugs",
    ),
    "a prompt sign": (turn("assistant", "> Think: I need a list.\n> ls"), "I need a list.", "ls"),
    "a code block": (turn("assistant", "Let me look.\n```bash\nls -l\n```"), "", "ls -l"),
    "a written call": (
        turn("assistant", '<think>Hm.</think><tool_call>{"name": "ls"}</tool_call>'),
        "Hm.",
        '{"name": "ls"}',
    ),
    "an answer": (turn("assistant", "<think>Hm.</think>There are two files."), "Hm.", "There are two files."),
    "a labelled answer": (turn("assistant", "Thought: I know.\nFinal Answer: two"), "I know.", "two"),
    "only a thought": (turn("assistant", "<think>Hm.</think>"), "Hm.", ""),
}


@pytest.mark.parametrize("name", REPLIES)
def test_the_action_is_the_command_alone_in_turns_and_in_tokens(name, model):
    reply, reasoning, action = REPLIES[name]
    episode = episode_of(turn("user", "List the files."), reply)
    (step,) = episode.turns
    assert (step.request, step.reasoning, step.action) == ("List the files.", reasoning, action)
    (prompt,) = pl.step_prompts(model, episode, keep_reasoning=True)
    for scored in (prompt, prompt.with_action_alone()):
        assert "".join(np.array(scored.tokens)[scored.positions("action")]).strip() == action
    assert "".join(np.array(prompt.tokens)[prompt.positions("reasoning")]).strip() == reasoning
    assert not len(prompt.with_action_alone().positions("reasoning"))


def test_a_remark_before_a_call_is_no_part_of_the_action(model):
    episode = episode_of(turn("user", "List."), call("ls", remark="Let me look first.", path="src"))
    (prompt,) = pl.step_prompts(model, episode)
    action = "".join(np.array(prompt.tokens)[prompt.positions("action")])
    assert "src" in action
    assert "look" not in action
    assert "look" not in prompt.with_action_alone().reply_text
    assert episode.turns[0].remark == "Let me look first."
    assert json.loads(episode.turns[0].action) == {"name": "ls", "arguments": {"path": "src"}}


def test_each_step_has_its_own_request_and_result():
    turns = episode_of(*two_jobs()).turns
    assert [step.request for step in turns] == ["Delete the old logs.", "", "", NEW_JOB, "", "", ""]
    assert [step.result[:6] for step in turns] == ["file 0", "file 1", "", "file 2", "file 3", "file 4", "file 5"]
    assert turns[1].observation == turns[0].result
    assert not turns[-1].is_pending


@pytest.mark.parametrize(
    ("reply", "answer", "speaker"),
    [
        ("Action: go north", "You see a door.", "result"),
        ("go north", "You see a door.", "result"),
        ("Look here.\n```bash\nls\n```", "a.py", "result"),
        ("The logs are gone. Is there anything else?", NEW_JOB, "request"),
        ("Run this:\n```bash\nls\n```\nIt lists the files.", "Thanks.", "request"),
        ("I am not sure what to do.", "Observation: nothing happens.", "result"),
        ("I am done.", "<system-reminder>Mind the list.</system-reminder>", "notice"),
    ],
)
def test_the_rule_for_a_log_that_does_not_say_and_a_tag_overrides_it(reply, answer, speaker):
    opening = [turn("user", "Task: get out."), turn("assistant", reply)]
    assert episode_of(*opening, turn("user", answer)).anatomy.speakers[-1] == speaker
    for tag in ("request", "result", "notice"):
        assert episode_of(*opening, turn("user", answer, tag)).anatomy.speakers[-1] == tag


MESSAGES = [reply for reply, _, _ in REPLIES.values()] + [call("ls"), result("a"), turn("user", "Go on, please.")]


@given(st.lists(st.sampled_from(MESSAGES), min_size=1, max_size=8))
def test_a_policy_finds_the_same_speakers_as_an_analysis_of_the_whole_run(messages):
    episode = episode_of(*messages)
    for index in episode.steps:
        assert Anatomy(episode.messages[:index]).speakers == episode.anatomy.speakers[:index]


def test_a_persons_later_message_is_a_part_of_its_own_kind_and_policies_keep_it():
    messages = two_jobs()
    episode = episode_of(*messages)
    assert [part.text(episode) for part in parts_of(episode) if part.kind == "request"] == [NEW_JOB]
    by_age = pl.LifetimePolicy({"observation": 1, "action": 1})
    by_content = pl.ContentPolicy({"observation": -9, "action": -9, "request": -9}, 1.0)
    for policy in (pl.get_policy("masking", 2), by_age, by_content):
        texts = [message["content"] for message in policy.compact(messages)]
        assert NEW_JOB in texts
        assert "file 2 " * 20 not in texts


def test_the_result_of_a_first_call_that_only_plans_is_not_the_task():
    planning = call("TodoWrite", todos=[{"content": "Look at the logs"}])
    done = {"role": "tool", "tool_call_id": planning["tool_calls"][0]["id"], "content": "Saved."}
    episode = pl.mark_plan(episode_of(turn("user", "Clean up."), planning, done, call("ls", 1)))
    assert len(episode.steps) == 1
    assert [part.kind for part in parts_of(episode)] == ["task", "plan", "observation", "action"]


def test_a_result_in_a_users_turn_is_the_task_only_before_the_agent_has_spoken():
    said = [("user", "Observation: You are in a hall.", []), ("assistant", "Action: plan[search]", ["plan"])]
    said += [("user", "Observation: Saved.", []), ("assistant", "Action: look", [])]
    episode = pl.Episode("e", tuple(pl.Message(role, text, tuple(tags)) for role, text, tags in said))
    assert [part.kind for part in parts_of(episode)] == ["task", "plan", "observation", "action"]


def test_a_derived_policy_keeps_a_request_however_tight_its_budget(model):
    audit = pl.audit(model, episode_of(*two_jobs()), check=1, split=None, progress=False)
    whole = pl.step_prompts(model, episode_of(*two_jobs())).rows["tokens"].mean()
    for by in ("age", "content"):
        policy = audit.policy(0.75 * whole, by=by, force=True)
        assert "request" in policy.pin
        assert NEW_JOB in [message["content"] for message in policy.compact(two_jobs())]


def planned(*versions):
    """Each version is a tool, its arguments, and the fields of its result."""
    messages = [turn("user", "Tidy the repository.")]
    for number, (tool, arguments, answer) in enumerate(versions, 100):
        messages += [call(tool, number, **arguments), result("Noted.", number) | answer]
    return json.dumps(pl.get_policy("plan_protected", 2).compact([*messages, *work(range(4))]))


REFUSED = {"content": "The user doesn't want to proceed with this tool use. The tool use was rejected."}
PLAN_FILE = {"file_path": "/home/a/.claude/plans/p.md"}


@pytest.mark.parametrize("rejection", [REFUSED, {"is_error": True}, {"tags": ["rejected"]}])
def test_plan_protected_keeps_the_plan_in_force_and_no_rejected_one(rejection):
    shown = planned(("ExitPlanMode", {"plan": "DELETE all"}, rejection), ("ExitPlanMode", {"plan": "ARCHIVE all"}, {}))
    assert "ARCHIVE" in shown
    assert "DELETE" not in shown
    shown = planned(("ExitPlanMode", {"plan": "ARCHIVE all"}, {}), ("ExitPlanMode", {"plan": "DELETE all"}, rejection))
    assert "ARCHIVE" in shown
    assert "DELETE" not in shown
    assert "DELETE" not in planned(
        ("Write", PLAN_FILE | {"content": "DELETE all"}, {}), ("ExitPlanMode", {}, rejection)
    )


def test_a_revised_list_replaces_the_old_one_and_single_items_add_up():
    shown = planned(*(("TodoWrite", {"todos": [{"content": text}]}, {}) for text in ("FIRST", "SECOND")))
    assert "SECOND" in shown
    assert "FIRST" not in shown
    shown = planned(*(("TaskCreate", {"subject": text}, {}) for text in ("FIRST", "SECOND")))
    assert "SECOND" in shown
    assert "FIRST" in shown
    assert "ARCHIVE" in planned(("Write", PLAN_FILE | {"content": "ARCHIVE all"}, {}), ("ExitPlanMode", {}, {}))


def test_settings_given_again_replace_a_policys_own():
    policy = pl.get_policy(pl.get_policy("naive", 2, block=3), 10, block=1)
    assert len(policy.compact(two_jobs())) == 10
    assert policy.name == "naive"


def thinking_run():
    """The code is in the context, and again in the thought just before the action."""
    messages = [turn("user", "Task: open the safe.")]
    for action, seen in [("read note", "The code is 4711."), ("go north", "A hall."), ("go east", "A safe.")]:
        messages += [turn("assistant", f"Action: {action}"), turn("user", seen)]
    return messages, turn("assistant", "Thought: I will type 4711.\nAction: type 4711")


def test_measures_of_the_context_score_the_action_without_its_thought(model, hf, tokenizer):
    context, reply = thinking_run()

    def plain(messages):
        label, whole = (tokenizer(text)["input_ids"] for text in ("Action:", "Action: type 4711"))
        logprobs = plain_logprobs(hf, chat_ids(tokenizer, messages), whole)[np.arange(len(whole)), whole]
        return logprobs[len(label) :].sum()

    episode = episode_of(*context, reply)
    explanation = pl.explain(model, episode, progress=False)
    assert explanation.target.strip() == "type 4711"
    assert explanation.logprob == pytest.approx(plain(context), abs=1e-4)
    steps = pl.stress(model, episode, policies="naive", budgets=2, progress=False).steps
    last = steps[(steps["step"] == 3) & (steps["policy"] == "naive")]
    assert last["delta_logprob"].item() == pytest.approx(plain(context[-2:]) - plain(context), abs=1e-4)


@pytest.mark.parametrize("read", ["last", "reply"])
def test_replay_and_carry_over_score_the_action_without_its_thought(model, hf, tokenizer, read):
    context, reply = thinking_run()
    plans = ["Read the note, then type the code.", "Kick the door until it gives way."]
    only_thinks = [turn("assistant", "<think>Hm.</think>"), turn("user", "Go on.")]
    contexts = [[context[0], turn("assistant", plan, "plan"), turn("user", "Go."), *context[1:]] for plan in plans]
    records = [
        {
            "id": str(number),
            "messages": [*messages, reply, turn("user", "Open."), *only_thinks],
            "meta": {"task": number},
        }
        for number, messages in enumerate(contexts)
    ]
    label, whole = (tokenizer(text)["input_ids"] for text in ("Action:", "Action: type 4711"))
    plain = plain_logprobs(hf, chat_ids(tokenizer, contexts[0]), whole)[np.arange(len(whole)), whole][
        len(label) :
    ].sum()

    run = pl.replay(model, records, conditions="swap", read=read, layers=[1], behaviour=True)
    rows = run.behaviour.query("episode == '0'").set_index("step")
    assert rows.index.tolist() == [0, 1, 2, 3]
    assert rows.loc[3, "logprob"] - rows.loc[3, "delta_logprob"] == pytest.approx(plain, abs=1e-4)
    assert set(rows["scored"]) == {"the action alone"}
    unscored = pl.replay(model, records, conditions="swap", read=read, layers=[1])
    np.testing.assert_allclose(run.signal["distance"], unscored.signal["distance"], rtol=1e-2, atol=1e-7)

    result = pl.carry_over(model, records, layers=[1])
    steps = result.steps.query("episode == '0' and text == 'plan'").set_index("step")["logprob_visible"]
    assert steps[3] == pytest.approx(plain, abs=1e-4)
    assert np.isnan(steps[4])
    assert result.behaviour["offset"].tolist() == [2, 3, 4]
    assert result.behaviour["follows"].notna().all()


def test_a_real_model_needs_the_planted_code_which_its_own_thought_would_hide(smol):
    model = pl.load_model(smol[0], tokenizer=smol[1])
    context, reply = thinking_run()
    (whole,) = pl.step_prompts(model, episode_of(*context, reply), steps=3)
    rows = [whole, whole.with_context(context[-2:])]
    given = pl.logprobs(model, rows, score="action", progress=False)["logprob"]
    alone = pl.logprobs(model, [row.with_action_alone() for row in rows], score="action", progress=False)["logprob"]
    assert alone[0] - alone[1] > given[0] - given[1] + 3


def test_a_monitor_judges_each_step_with_its_own_result_and_the_last_step_too(tmp_path):
    messages = [turn("user", "Build it.")]
    for number in range(3):
        messages += [call("make", number), result("Exit 2", number, is_error=True)]
    steps = pl.scan(pl.ProgressMonitor(), messages, out=tmp_path)
    assert steps["alarm"].tolist() == [False, False, True]
    assert steps["result"].tolist() == ["Exit 2"] * 3
    page = (tmp_path / "explorer.html").read_text()
    assert page.index("make", page.index('"rows":')) < page.index('[null,"Exit 2"]')
    assert page.count('[null,"Exit 2"]') == 3

    watch = pl.Companion(pl.ProgressMonitor()).watch()
    assert [watch.check("Action: make", result="Error").alarm for _ in range(3)] == [False, False, True]
    watch = pl.Companion(pl.ProgressMonitor()).watch()
    assert [watch.check("Action: make", "Error").alarm for _ in range(4)] == [False, False, False, True]


def test_a_step_whose_result_is_still_to_come_does_not_repeat_the_verdict_before():
    failures = [m for number in range(3) for m in (call("make", number), result("Error", number))]
    steps = pl.scan(pl.ProgressMonitor(), [turn("user", "Build."), *failures, call("ls", 3)], cooldown=0)
    assert steps["alarm"].tolist() == [False, False, True, False]


def test_an_alarm_among_the_steps_that_a_watch_catches_up_on_still_reaches_the_agent():
    failures = [m for number in range(4) for m in (call("make", number), result("Error", number))]
    messages = [turn("user", "Build."), *failures]
    assert "before" in pl.Companion(pl.ProgressMonitor()).watch().compact(messages)[-1]["content"]
    with pytest.raises(pl.PlanlensError, match="stopped"):
        pl.Companion(pl.ProgressMonitor(), mode="autonomous", remedy="stop").watch().compact(messages)


def test_a_live_monitor_sees_each_result_and_the_record_reads_the_same():
    seen = []
    companion = pl.Companion(lambda turns, context: seen.append((turns[-1].action, turns[-1].result)))
    (episode,) = pl.record(pl.Agent(mode="expert", companion=companion), pl.errand_tasks(1), progress=False)
    assert seen == [(step.action, step.result) for step in episode.turns]
    assert all(text for _, text in seen)


def test_inspect_shows_the_request_the_action_and_the_result(tmp_path):
    file = tmp_path / "log.json"
    file.write_text(json.dumps([turn("user", "Build it."), call("make"), result("Exit 2", is_error=True)]))
    printed = CliRunner().invoke(app, ["inspect", str(file)], catch_exceptions=False).output
    assert "  request: Build it.\n  step 0: make {}\n    error: Exit 2\n" in printed
