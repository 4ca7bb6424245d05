"""Every monitor on three sets of other agents' runs: KnowAgent's, AgentProcessBench's and AgentRx's.

    python benchmarks/monitors.py [FOLDER]

The text monitors read each run whole. So that a CPU can do it, the probe's model reads each message cut to 300
characters. Its scores are out of fold, and folds keep a task together. A stopped run resumes from FOLDER.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import common
import pandas as pd

import planlens as pl
from planlens import stats
from planlens.probes import scores

CHARACTERS = 300
LAYERS = [8, 14, 20]
LABELLED = common.DATA / "labelled"


def data_sets() -> dict[str, tuple[list[pl.Episode], Any]]:
    successful = [e for e in pl.read_episodes(LABELLED / "agentrx_tau_retail_100.json") if e.meta["reward"]]
    failed = pl.read_episodes(LABELLED / "agentrx_tau_retail_failed_29.json")
    return {
        "AgentProcessBench": (pl.read_episodes(LABELLED / "agentprocessbench_hotpotqa_250.jsonl"), "agentprocessbench"),
        "AgentRx": ([*successful, *failed], LABELLED / "agentrx_tau_retail_failed_29_labels.json"),
        "KnowAgent": (pl.read_episodes(common.DATA / "loops" / "knowagent_alfworld_llama-2-13b_D0.jsonl"), None),
    }


def shortened(episode: pl.Episode) -> pl.Episode:
    """Each message keeps its start and its end."""
    half = CHARACTERS // 2
    messages = [
        m.splice(half, len(m.content) - half, " … ") if len(m.content) > CHARACTERS else m for m in episode.messages
    ]
    return replace(episode.with_messages(messages), tools=())


def main(folder: str = "out/monitors") -> None:
    model = pl.load_model(common.MODEL)
    trainings = {}
    for name, (episodes, labels) in data_sets().items():
        monitors = {}
        if labels is not None:
            short = list(map(shortened, episodes))
            trainings[name] = pl.train_companion(model, short, labels=labels, layers=LAYERS, out=Path(folder, name))
            monitors["probe"] = trainings[name].predictions.rename(columns={"probe": "score"})
        result = pl.score_monitors(
            episodes, monitors, labels=labels, out=Path(folder, f"{name}-scores"), overwrite=True
        )
        good = result.predictions.groupby("episode")["good"].first()
        print(
            f"\n{name}: {good.sum()} successful runs and {(~good).sum()} failed ones",
            result,
            *result.notes,
            sep="\n",
            flush=True,
        )

    lines = []
    for source, target in [list(trainings), list(trainings)[::-1]]:
        probe, states = trainings[source].probe, trainings[target].states
        rows = states.rows.assign(score=probe.probability(states.at(probe.layer))).merge(trainings[target].predictions)
        auroc = scores.auroc(rows["label"].to_numpy(bool), rows["score"].to_numpy())
        found: stats.Estimate = scores.Bootstrap(pd.factorize(rows["task_id"])[0], 0)(auroc, "auroc")
        lines.append({"trained on": source, "scored on": target} | found.columns("auroc"))
    common.show(lines)
    print("Target: twice the production rules' catch rate, with at most 5% of successful runs disturbed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
