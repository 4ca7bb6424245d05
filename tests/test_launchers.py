"""Shards that torchrun and SLURM hand out."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT, assert_same_tables, tiny

import planlens as pl
from planlens.cli.launch import Launch


def test_two_processes_under_torchrun_give_the_tables_of_one(tokenizer, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    episodes = pl.example_episodes(3)
    pl.write_episodes(episodes, tmp_path / "episodes.jsonl")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    replay = ["replay", "episodes.jsonl", "--model", "model", "--conditions", "swap", "--out", "both"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([*torchrun, *loopback, "-m", "planlens", *replay], cwd=tmp_path, env=environment, check=True)
    pl.replay(pl.load_model(tmp_path / "model"), episodes, conditions=["swap"], out=tmp_path / "one")
    assert_same_tables(tmp_path / "both", tmp_path / "one")
    assert sorted(len(pl.load_run(folder).episodes) for folder in (tmp_path / "both").glob("shard-*")) == [1, 2]


def in_array(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))


@pytest.mark.parametrize("ids", [range(4), range(1, 5), range(10, 30, 5)])
def test_an_array_hands_out_every_shard_once(monkeypatch, ids):
    shards = []
    for task in ids:
        in_array(monkeypatch, ID=task, COUNT=len(ids), MIN=ids[0], MAX=ids[-1], STEP=ids.step)
        shards.append(Launch.of_this_process().shard)
    assert shards == ["0/4", "1/4", "2/4", "3/4"]


def test_torchrun_within_an_array_multiplies_the_shards(monkeypatch):
    in_array(monkeypatch, ID=2, COUNT=3, MIN=0, MAX=2)
    for name, value in {"LOCAL_RANK": "1", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert Launch.of_this_process().shard == "5/6"


def test_an_uneven_array_is_refused(monkeypatch):
    in_array(monkeypatch, ID=3, COUNT=3, MIN=0, MAX=7)
    with pytest.raises(pl.PlanlensError, match="give --shard"):
        Launch.of_this_process()
