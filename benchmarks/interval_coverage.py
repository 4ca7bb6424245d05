"""How often `evaluate_probe`'s 95% interval for R² holds the fitted probe's R² on new synthetic data."""

import sys

import common
import numpy as np
from sklearn.metrics import r2_score

import planlens as pl

sys.path.insert(0, str(common.ROOT / "tests"))
from synthetic import world

TRIALS = 300
FRESH, FRESH_LABELS, _ = world("planted", 999, episodes=6000, width=4, layers=2)


def covers(seed: int, episodes: int) -> bool:
    states, labels, _ = world("planted", seed, episodes=episodes, width=4, layers=2)
    result = pl.evaluate_probe(pl.Activations(states.at(1), states.rows[["episode"]], [1]), labels, shuffles=0)
    line = result.scores.query("predictor == 'probe' and metric == 'r2'").iloc[0]
    return line["low"] < r2_score(FRESH_LABELS, result.probe.predict(FRESH)) < line["high"]


if __name__ == "__main__":
    shares = {episodes: np.mean([covers(seed, episodes) for seed in range(TRIALS)]) for episodes in (40, 80)}
    common.show([{"episodes": episodes, "covered": share, "target": 0.95} for episodes, share in shares.items()])
