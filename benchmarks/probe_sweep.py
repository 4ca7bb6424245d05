"""A ridge sweep at the paper's size, with 200 label shuffles, beside scikit-learn's loop with none."""

import common
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import planlens as pl

EPISODES, STEPS, LAYERS, WIDTH = 80, 17, 15, 8192


def main() -> None:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((EPISODES * STEPS, LAYERS, WIDTH), dtype=np.float32)
    labels = rng.standard_normal(len(values))
    values += np.float32(labels)[:, None, None] * rng.standard_normal((LAYERS, WIDTH), dtype=np.float32) * 0.1
    rows = {"episode": np.repeat(np.arange(EPISODES), STEPS), "offset": np.tile(np.arange(1, STEPS + 1), EPISODES)}

    ours, result = common.timed(lambda: pl.evaluate_probe(pl.Activations(values, rows), labels, shuffles=200))
    predictions = result.predictions.query("predictor == 'probe'")
    folds = predictions["fold"].to_numpy()
    theirs, expected = common.timed(
        lambda: [cross_val_predict(Ridge(), values[:, i], labels, cv=PredefinedSplit(folds)) for i in range(LAYERS)]
    )

    at_the_chosen_layers = np.array(expected)[np.array(result.chosen_layers)[folds], np.arange(len(labels))]
    gap = np.abs(predictions["value"] - at_the_chosen_layers).max()
    by_layer = result.sweep.query("metric == 'r2'")["value"]
    np.testing.assert_allclose(by_layer, [r2_score(labels, layer) for layer in expected], atol=1e-4)
    print(f"Largest gap between predictions: {gap:.1e} (target 1e-4)")
    common.show([{"scikit-learn s": theirs, "planlens s": ours, "ratio": ours / theirs, "target, at most": 3}])


if __name__ == "__main__":
    main()
