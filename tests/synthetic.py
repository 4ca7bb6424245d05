"""States whose relation to their labels is known."""

import numpy as np
import pandas as pd

import planlens as pl


def world(name, seed=0, episodes=40, width=16, layers=3, turn=0):
    """Activations, labels and a direction. Whatever is there to read lies along it, in layer 1.

    Two episodes share each task. `turn` picks another direction.
    """
    rng, steps = np.random.default_rng(seed), 8
    episode, step = np.repeat(np.arange(episodes), steps), np.tile(np.arange(steps), episodes)
    task, size = episode // 2, episodes * steps
    rows = pd.DataFrame({
        "episode": [f"e{e}" for e in episode],
        "task_id": [f"{seed}-{t}" for t in task],
        "step": step,
        "offset": step + 1,
        "tokens": 100 + 30 * step + rng.integers(20, size=size),
        "text": rng.choice(["a drawer", "a shelf", "a sink"], size),
        "task_type": np.array(["wash", "heat"])[task % 2],
        "plan_tokens": rng.integers(20, 60, episodes)[episode],
    })  # fmt: skip
    values, noise = rng.normal(size=(size, layers, width)), rng.normal(size=size)
    direction = np.linalg.qr(np.random.default_rng(12345).normal(size=(width, 2)))[0][:, turn]
    if name == "planted":
        shown = np.sqrt(0.5) * (rng.normal(size=episodes)[episode] + rng.normal(size=size))
        labels = shown + 0.3 * noise
    elif name in ("clock", "exact clock"):
        shown, labels = 4 / (step + 1), 1 / (step + 1) + 0.03 * noise * (name == "clock")
    elif name == "confounded":
        shown = 2 * (task % 2) + rows["plan_tokens"].to_numpy() / 20
        labels = shown + 0.2 * noise
    elif name == "fingerprint":
        shown, labels = 0 * noise, rng.normal(size=episodes)[task]
        values[:, 1] = 0.1 * values[:, 1] + rng.normal(size=(episodes, width))[task]
    else:
        shown, labels = 0 * noise, noise
    values[:, 1] += 4 * shown[:, None] * direction
    return pl.Activations(values, rows, provenance={"model": "synthetic", "blocks": layers}), labels, direction
