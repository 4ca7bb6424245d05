"""The errand, TextCraft, ALFWorld and HotpotQA, on real games and questions."""

import json
import os
import re
import sys
from importlib.util import find_spec

import pytest
from helpers import among_recipes

import planlens as pl
from planlens.environments import alfworld
from planlens.environments.hotpotqa import answer_scores

EXPERT = pl.Agent(mode="expert", max_steps=50)


def test_only_the_plan_tells_errands_apart():
    first, second = pl.record(EXPERT, pl.errand_tasks(2))
    assert first.meta["outcome"] == second.meta["outcome"] == "success" and first.plan != second.plan
    assert [m for m in first.messages if m.role != "assistant"] == [m for m in second.messages if m.role != "assistant"]
    (task,) = pl.errand_tasks(1)
    task.reset(0)
    seen = [task.step(action) for action in ["go to the moon", *task.solution()[1:]]]
    assert [s.info["correct"] for s in seen] == [False, *[True] * 4] and not seen[0].valid
    assert seen[-1].done and not seen[-1].success


@pytest.mark.parametrize(("depth", "goals"), [(1, 125), (2, 291), (3, 117), (4, 11)])
def test_the_expert_crafts_every_goal_with_only_the_listed_recipes(depth, goals):
    for task in pl.textcraft_tasks(goals, depths=depth):
        listed = task.reset(0).text
        seen = [task.step(action) for action in task.solution()]
        assert all(one.valid for one in seen) and [one.done for one in seen] == [False] * (len(seen) - 1) + [True]
        assert seen[-1].success and task.meta["depth"] == depth
        assert all(action.split(" using ")[0] in listed for action in task.solution() if action.startswith("craft"))
    with pytest.raises(pl.PlanlensError, match=f"there are {goals} at"):
        pl.textcraft_tasks(goals + 1, depths=depth)


def test_textcraft_keeps_its_order_and_each_episodes_inventory(capsys):
    tasks = pl.textcraft_tasks(4)
    assert [task.meta["depth"] for task in tasks] == [1, 2, 1, 2]
    assert [task.id for task in pl.textcraft_tasks(2, start=2)] == [task.id for task in tasks[2:]]
    first, second = tasks[:2]
    assert first.reset(0) == first.reset(1) != second.reset(0)
    assert first.step("get 2 sand").valid and "sand" in first.step("inventory").text
    assert "sand" not in second.step("inventory").text
    for action in ["dance", "get 1 stick", "craft 1 glass using 9 sand", second.solution()[-1]]:
        seen = second.step(action)
        assert not (seen.valid or seen.done) and "minecraft:" not in seen.text
    assert capsys.readouterr().out == ""
    with pytest.raises(pl.PlanlensError, match=r"one or more of \[1, 2, 3, 4\]"):
        pl.textcraft_tasks(depths=5)


def test_an_environment_words_the_form_of_a_reply(model):
    (goal,), agent = pl.textcraft_tasks(1), pl.Agent(model, mode="free", max_steps=1, max_new_tokens=1)
    crafting, errand = (pl.record(agent, [task])[0].messages[0].content for task in (goal, *pl.errand_tasks(1)))
    assert crafting.endswith(goal.reply_format) and "Thought:" not in crafting
    assert "Thought:" in errand


@pytest.fixture
def games(data):
    if not find_spec("alfworld"):
        problem = 'needs pip install ".[alfworld]"'
        pytest.fail(problem) if os.environ.get("PLANLENS_REQUIRE_DATA") else pytest.skip(problem)
    return pl.alfworld_tasks(data / "alfworld")


def test_the_planner_wins_a_game_of_each_type(games):
    argv, engines = list(sys.argv), len(alfworld._IDLE)
    episodes = pl.record(EXPERT, games[:6], batch_size=2)
    assert len(games) == 134 and len({e.meta["task_type"] for e in episodes}) == 6
    assert [e.meta["outcome"] for e in episodes] == ["success"] * 6
    assert all(e.plan.startswith("1. ") and e.task in e.messages[1].content for e in episodes)
    assert "put OBJECT in/on PLACE" in games[0].instructions
    assert sys.argv == argv and len(alfworld._IDLE) <= engines + 2


def test_the_recipes_worked_example_types_its_commands_as_the_game_lists_them(games):
    def forms(commands):
        return {re.sub(r"\w+ \d+", "THING", command) for command in commands}

    with among_recipes():
        from papers.prompts import with_example
    game = next(game for game in games if game.meta["task_type"] == "clean")
    shown = re.findall(r"You: Action: (.*)", with_example(game).instructions)
    listed = set(game.reset(0).choices)
    for command in ["go to fridge 1", *game.solution()]:
        listed |= {*game.step(command).choices}
    game.close()
    assert len(forms(shown)) == 5 and forms(shown) <= forms(listed)
    assert "An example" not in game.instructions


def test_a_model_plays_a_real_game(games, model):
    (episode,) = pl.record(pl.Agent(model, mode="choice", max_steps=4, plan_tokens=4), games[0])
    assert episode.meta["outcome"] == "step_limit" and [line["valid"] for line in episode.meta["log"]] == [True] * 4
    games[0].reset(0)
    assert not games[0].step("dance").valid
    games[0].close()


def test_missing_games_or_a_missing_extra(games, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    with pytest.raises(pl.PlanlensError, match="run alfworld-download"):
        pl.alfworld_tasks()
    monkeypatch.setattr(alfworld, "find_spec", lambda name: None)
    with pytest.raises(pl.PlanlensError, match=r'pip install "\.\[alfworld\]"'):
        pl.alfworld_tasks()


def test_every_real_question_can_be_answered(data):
    for file, count in [("hotpot_dev_distractor_103", 103), ("hotpot_dev_retrieved_with_gold_148", 148)]:
        episodes = pl.record(EXPERT, pl.hotpotqa_tasks(data / f"hotpotqa/{file}.json"))
        assert [e.meta["outcome"] for e in episodes] == ["success"] * count
        assert not any("There is no page" in m.content for e in episodes for m in e.messages)


def test_search_lookup_and_finish():
    pages = {
        "title": ["Elm Town", "Fern (ship)"],
        "sentences": [["A port.", " It sells wool.", " Wool is warm."], ["A ferry."]],
    }
    (task,) = pl.hotpotqa_tasks([{"id": 7, "question": "What?", "answer": "red wool", "context": pages}])
    assert task.id == "7" and task.reset(0).text == "Question: What?"
    actions = ["lookup[x]", "search[fern]", "Search[the elm town]", *["lookup[wool]"] * 3]
    assert [task.step(action).text for action in actions] == [
        "No page is open. Search first.",
        "There is no page 'fern'. Similar: Fern (ship); Elm Town.",
        "A port. It sells wool. Wool is warm.",
        "(1 of 2) It sells wool.",
        "(2 of 2) Wool is warm.",
        "No more results.",
    ]
    assert not task.step("guess").valid
    end = task.step("finish[The wool!]")
    assert end.done and not end.success and end.info["f1"] == pytest.approx(2 / 3)


def test_answer_scores():
    assert answer_scores("The U.S. Army", "US  army") == (True, 1) and answer_scores("x", "y") == (False, 0)
    assert answer_scores("new new york", "New York City Hall") == (False, pytest.approx(2 / (3 / 2 + 4 / 2)))
    assert answer_scores("yes it is", "yes") == (False, 0) and answer_scores("Yes.", "yes") == (True, 1)


def test_bad_question_files(tmp_path):
    (tmp_path / "test.json").write_text(json.dumps([{"_id": "a", "question": "?", "context": [["T", ["s"]]]}]))
    for name, message in [("test.json", r"test.json, record 0: .*answer"), ("absent.json", "Download")]:
        with pytest.raises(pl.PlanlensError, match=message):
            pl.hotpotqa_tasks(tmp_path / name)
