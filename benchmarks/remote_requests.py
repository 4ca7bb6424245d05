"""Remote replay beside one nnsight trace for each step and condition, on the NDIF test server.

Run `bash tests/ndif/install.sh` first. Add `sandbox` for the path that an ordinary API key gets.
"""

import os
import sys
from typing import Any
from unittest import mock

os.environ["NDIF_HOST"] = "http://127.0.0.1:8001"  # before nnsight is imported
os.environ["PLANLENS_SPAWN_RUNNERS"] = "1"  # a new Python for each sandboxed request, as on the real service

import common
import nnsight
import torch

import planlens as pl
from planlens.models.remote.ndif import Client

sys.path.insert(0, str(common.ROOT / "tests"))
import ndif_server


def one_trace(model: Any, ids: list[int]) -> torch.Tensor:
    with model.trace(input_ids=torch.tensor([ids]), remote=True) as tracer:
        states = nnsight.save([])
        for block in model.model.layers:
            states.append(block.output[0, -1].clone().cpu())
        tracer.stop()
    return torch.stack(states)


def main(path: str) -> None:
    nnsight.CONFIG.APP.REMOTE_LOGGING = False
    episode = common.twenty_step_episodes()[0]
    with ndif_server.running() as server, server.path(path):
        pl.load_model(common.MODEL, remote=True)  # deploys the model, which neither side should pay for
        with mock.patch.object(Client, "submit", autospec=True, side_effect=Client.submit) as submit:
            model = pl.load_model(common.MODEL, remote=True)
            ours, run = common.timed(lambda: pl.replay(model, [episode], conditions=["strip"], progress=False))
        prompts = [common.step_ids(model.tokenizer, e) for e in (episode, episode.without_plan())]
        theirs, states = common.timed(
            lambda: [torch.stack([one_trace(model.wrapped, ids) for ids in p]) for p in prompts]
        )
    common.assert_agrees(run.signal, common.distances(*states))
    traces, requests = sum(map(len, prompts)), submit.call_count
    print(f"The {path} path. planlens's requests include its self-check on load.")
    common.show([
        {"measure": "requests", "traces": traces, "planlens": requests, "ratio": traces / requests, "target": 20},
        {"measure": "seconds", "traces": theirs, "planlens": ours, "ratio": theirs / ours, "target": 10},
    ])  # fmt: skip


if __name__ == "__main__":
    main("sandbox" if "sandbox" in sys.argv else "trusted")
