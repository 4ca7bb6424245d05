"""Does a remedy raise a live agent's success? It is chosen on pilot tasks, and tested on 60 others.

    python benchmarks/remedies.py [FOLDER [MODEL]]

A stopped run resumes from FOLDER.
"""

import sys
from dataclasses import replace
from pathlib import Path

import common
import numpy as np

import planlens as pl
from planlens import stats

PILOT, TEST = 18, 60
REMEDIES = ("guide", "collapse", "rewind", "forbid", "resample")
MONITOR = pl.ProgressMonitor(threshold=0.2)  # the tasks allow 10 steps, so the first repeat raises an alarm


def main(folder: str = "out/remedies", name: str = common.MODEL) -> None:
    agent = pl.Agent(pl.load_model(name), max_steps=10, temperature=0.3)
    arms = {remedy: pl.Companion(MONITOR, mode="autonomous", remedy=remedy, cooldown=0) for remedy in REMEDIES}
    pilot = pl.compare_companions(
        agent, pl.companion_tasks(PILOT, start=2000), arms, out=Path(folder, "pilot"), batch_size=18
    )
    chosen = pilot.summary.set_index("arm")["success"][list(REMEDIES)].idxmax()
    print(pilot, f"Chosen: {chosen}", sep="\n", flush=True)

    tested = {
        chosen: arms[chosen],
        "step limit": pl.Companion(pl.StepLimit(7), mode="autonomous", remedy="stop"),
        "Gemini CLI's rules": replace(arms[chosen], monitor=pl.ProductionRules("gemini-cli")),
        "OpenHands's rules": replace(arms[chosen], monitor=pl.ProductionRules("openhands")),
    }
    result = pl.compare_companions(
        agent, pl.companion_tasks(TEST), tested, random_like=chosen, out=Path(folder, "test"), batch_size=30
    )
    print(result)
    success = result.outcomes.pivot(index=["task_type", "environment"], columns="arm", values="success")
    lines = []
    for other in ("none", "random"):
        differences = (success[chosen] - success[other]).to_numpy(float)
        line = {"against": other} | stats.bounded_mean(differences, (-1, 1)).columns("difference")
        lines.append(line | {"p": f"{stats.mcnemar(int(np.sum(differences > 0)), int(np.sum(differences < 0))):.2g}"})
    common.show(lines)
    print(
        success.groupby("task_type").mean().to_string(), "Target: 10 points more than none and than random.", sep="\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
