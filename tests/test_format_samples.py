"""The sample of each agent's log format, against the episodes, steps and plan that come with it."""

import json

import pytest
from helpers import DATA

import planlens as pl

ANSWERS = DATA / "formats" / "expected.json"
EXPECTED = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}


def test_every_sample_has_its_answer(data):
    assert {path.name for path in (data / "formats").iterdir()} == {*EXPECTED, ANSWERS.name}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_is_read_right_and_whole(data, name):
    expected = EXPECTED[name]
    episodes = pl.read_episodes(data / "formats" / name)
    assert [len(episode.steps) for episode in episodes] == expected["steps"]
    assert not episodes.unreadable
    if expected["plan_contains"] is None:
        assert episodes[0].plan is None
    else:
        assert expected["plan_contains"] in episodes[0].plan
    for episode in episodes:
        assert not episode._account.tally.unread
        assert not episode._account.doubts
