import json
import re

import pytest

import planlens as pl

GAME = """You are in the middle of a room. You see a desk 1.
Your task is to: put a pen on desk.
> think: Find a pen, then the desk.
OK.
> look
You are in the middle of a room. You see nothing.
> Think: No pen here.
> go to desk 1
On the desk 1,
you see a pen 1.
"""
QUESTION = """Question: Who wrote it?
Thought 1: Search the book.
Action 1: Search[Book]
Observation 1: A book.
Question: a chapter's title.
Answer: its sequel.
Thought 2: It is by Ann.
Action 2: Finish[Ann]
Observation 2: Answer is CORRECT
Correct answer: Ann
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "log.txt").write_bytes(text.encode(encoding))
    return pl.read_episodes(tmp_path / "log.txt")


def test_the_alfworld_style(tmp_path):
    first, second = read(tmp_path, f"{GAME}STATUS: FAIL\nNew plan: be quick\n\n{GAME}> ")
    assert [m.content for m in first.without_plan().messages[1:]] == [
        "> look",
        "You are in the middle of a room. You see nothing.",
        "> Think: No pen here.\n> go to desk 1",
        "On the desk 1,\nyou see a pen 1.",
    ]
    assert (first.plan, first.offsets, first.task) == ("Find a pen, then the desk.", [1, 2], "put a pen on desk.")
    assert first.meta == {"outcome": "fail", "reflection": "New plan: be quick"} and second.messages == first.messages


def test_demonstrations_before_the_real_task_are_setup(tmp_path):
    entry = f"Solve a task. Here is an example.\n{GAME}\nHere is the task:\n{GAME.replace('a pen on', 'a cup on')}"
    episodes = read(tmp_path, "".join(f"#####\n\nEnvironment #{n}:\n{entry}\nSTATUS: OK\n\n#####\n" for n in range(2)))
    assert [(e.task, len(e.steps), e.messages[0].tags) for e in episodes] == [("put a cup on desk.", 2, ("setup",))] * 2


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_the_hotpotqa_style(tmp_path, newline, encoding):
    text = f"------- BEGIN CORRECT AGENTS -------\n\n{QUESTION}\n------- BEGIN HALTED AGENTS -------\n{QUESTION}"
    first, second = read(tmp_path, text.replace("\n", newline), encoding)
    assert (first.plan, first.offsets, second.meta["outcome"]) == ("Search the book.", [0, 1], "halted")
    assert first.meta == {"task": "Who wrote it?", "outcome": "correct", "answer": "Ann"}
    assert first.messages[2].content == "Observation 1: A book.\nQuestion: a chapter's title.\nAnswer: its sequel."
    assert first.without_plan().messages[1].content == "Action 1: Search[Book]"


def test_inside_json(tmp_path):
    assert [e.id for e in read(tmp_path, json.dumps({"one": GAME, "two": QUESTION * 2}))] == ["one", "two-0", "two-1"]
    (episode,) = read(tmp_path, json.dumps({"name": "game", "won": True, "log": GAME}))
    assert (episode.id, episode.format, episode.meta["won"]) == ("game", "react", True)
    assert len(read(tmp_path, json.dumps([GAME, QUESTION]))) == 2


def test_other_text_is_refused(tmp_path):
    with pytest.raises(pl.PlanlensError, match=r"log.txt: unknown format.*react"):
        read(tmp_path, "Dear diary,\n> nothing happened")


def test_real_files_against_a_count_of_their_lines(data):
    for path in [*(data / "transcripts/react-text").iterdir(), *(data / "loops").glob("[kr]*")]:  # KnowAgent, Reflexion
        text, episodes = path.read_text(), pl.read_episodes(path)
        if path.suffix == ".json":
            text = "\n".join(json.loads(text).values())
        elif path.suffix == ".jsonl":
            text = "\n".join(json.loads(line)["traj"].strip() + "\n." for line in text.splitlines())
        turns = [m for e in episodes for m in e.messages if m.role == "assistant"]
        if "alfworld" in path.name:
            assert len(episodes) == text.count("Your task is to:"), path
            assert len(turns) == len(re.findall(r"(?m)(?:^>.*\n)+", text + "\n")), path
        else:
            assert len(episodes) == len(re.findall(r"(?m)^Question:", text)), path
            assert len(turns) == len(re.findall(r"(?m)^(Action \d+|Answer):", text)), path
