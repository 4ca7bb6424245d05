import pandas as pd
import pytest
from helpers import assert_same_tables, turn

import planlens as pl

pytestmark = pytest.mark.usefixtures("no_report")
BAD = [{"id": "planless", "messages": [turn("user", "x"), turn("assistant", "y")]}, {"id": "empty", "messages": []}]
EPISODES = [*BAD, *pl.example_episodes(4)]
OPTIONS = {"conditions": ["shuffle", "swap"], "layers": [1], "noise_rows": 2}


@pytest.mark.parametrize("shards", [["0/2", "1/2"], [f"{i}/6" for i in range(6, 0, -1)]])
def test_merged_shards_give_the_tables_of_one_run(model, tmp_path, shards):
    whole = pl.replay(model, EPISODES, out=tmp_path / "whole", **OPTIONS)
    for number, shard in enumerate(shards):
        pl.replay(model, EPISODES, shard=shard, out=tmp_path / f"part{number}", **OPTIONS)
    merged = pl.merge_runs(sorted(tmp_path.glob("part*")), tmp_path / "merged")
    assert_same_tables(tmp_path / "merged", tmp_path / "whole")
    pd.testing.assert_frame_equal(merged.skipped, whole.skipped)
    pd.testing.assert_frame_equal(merged.noise_floor, whole.noise_floor, atol=1e-9)
    assert merged.notes == whole.notes == []


def test_shards_that_do_not_make_a_whole_are_refused(model, tmp_path):
    def shard(name, which, episodes=EPISODES, **changes):
        pl.replay(model, episodes, shard=which, out=tmp_path / name, **OPTIONS | changes)
        return tmp_path / name

    first, unfinished = shard("first", "1/2"), shard("unfinished", "2/2")
    next(unfinished.glob("states/*")).unlink()
    for paths, message in [
        ([first], r"missing: 0 \(or 2\)"),
        ([first, first], "the same shard"),
        ([first, shard("seed", "2/2", seed=1)], "other seed"),
        ([first, shard("input", "2/2", EPISODES[:-1])], "other input"),
        ([first, unfinished], "unfinished"),
        ([tmp_path / "merged"], "a different folder"),
    ]:
        with pytest.raises(pl.PlanlensError, match=message):
            pl.merge_runs(paths, tmp_path / "merged")
    for which, message in [("3/2", "write I/N"), ("2/2", "holds a different run")]:
        with pytest.raises(pl.PlanlensError, match=message):
            shard("first", which)
