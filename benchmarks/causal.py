"""Attribution for all heads beside a plain capture, and a steering sweep beside one pass for each setting.

Each attribution and capture runs in a process of its own, which gives its peak memory.
"""

import json
import statistics
import subprocess
import sys

import common
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import planlens as pl

ROUNDS = 3
LAYERS, STRENGTHS, STEPS = [10, 20], [0.5, 1.0], 4


def one(name: str) -> None:
    model, episodes = pl.load_model(common.MODEL), common.twenty_step_episodes()[:2]
    both = [*episodes, *(pl.Episode(f"{e.id} stripped", e.without_plan().messages) for e in episodes)]
    work = {
        "capture": lambda: pl.capture(model, both, progress=False),
        "attribution": lambda: pl.attribute_heads(model, episodes, progress=False),
    }
    print(json.dumps([common.timed(work[name])[0], common.peak_gigabytes()]))


def attribution() -> None:
    runs: dict[str, list[list[float]]] = {"capture": [], "attribution": []}
    for name in [*runs] * ROUNDS:
        runs[name].append(json.loads(subprocess.check_output([sys.executable, __file__, name])))
    plain, ours = ([statistics.median(values) for values in zip(*some, strict=True)] for some in runs.values())
    lines = zip(("seconds", "peak GB"), plain, ours, strict=True)
    common.show([{"": name, "capture": a, "attribution": b, "ratio": b / a, "target": 1.5} for name, a, b in lines])


def steering() -> None:
    hf = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32")
    tokenizer, whole = AutoTokenizer.from_pretrained(common.MODEL), common.twenty_step_episodes()[0]
    episode = whole.with_messages(whole.messages[: whole.steps[STEPS - 1] + 1])
    direction = torch.nn.functional.normalize(torch.randn(hf.config.hidden_size), dim=0)

    def score(layer: int, strength: float) -> float:
        total = 0.0
        for ids, index in zip(common.step_ids(tokenizer, episode), episode.steps, strict=True):
            reply = tokenizer(episode.messages[index].content)["input_ids"]

            def add(module: object, args: object, x: torch.Tensor, start: int = len(ids) - 1) -> None:
                x[0, start:] += strength * x[0, start:].norm(dim=-1, keepdim=True) * direction

            with torch.no_grad(), hf.model.layers[layer].register_forward_hook(add):
                logits = hf(torch.tensor([ids + reply]), logits_to_keep=len(reply) + 1).logits[0, :-1]
            total += float(logits.log_softmax(-1)[range(len(reply)), reply].sum())
        return total / STEPS

    model, settings = pl.load_model(hf), [(layer, strength) for layer in LAYERS for strength in STRENGTHS]
    ours, table = common.timed(
        lambda: pl.steer(model, [episode], direction, layers=LAYERS, strengths=STRENGTHS, progress=False)
    )
    theirs, scores = common.timed(lambda: [score(*setting) for setting in [(0, 0.0), *settings]])
    np.testing.assert_allclose(table["change"][::2], np.array(scores[1:]) - scores[0], atol=0.01)
    each = {"script": theirs / len(scores), "planlens": ours / (len(table) + 1)}
    common.show([{"": "seconds a setting", **each, "ratio": each["script"] / each["planlens"]}])


if __name__ == "__main__":
    if sys.argv[1:]:
        one(sys.argv[1])
    else:
        attribution()
        steering()
