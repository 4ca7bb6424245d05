"""`make gpu-check`, as far as a CPU can show it."""

import importlib

import numpy as np
import pytest
from helpers import ROOT


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_check")


def test_the_rehearsal_runs_every_step(gpu_check, capsys):
    gpu_check.main(rehearse=True)
    printed = capsys.readouterr().out
    assert printed.count("agrees") > 40
    assert "a pass a condition" in printed


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_card_that_differs_fails_the_check(gpu_check, monkeypatch, wrong):
    results = iter([{"capture": lambda: np.ones(3)}, {"capture": lambda: np.full(3, wrong)}])
    monkeypatch.setattr(gpu_check, "uses", lambda model, prompts: next(results))
    tokenizer = gpu_check.trained_tokenizer(gpu_check.pl.example_episodes(1))
    assert gpu_check.disagreements(tokenizer, "float32", "cpu") == ["capture in float32"]
