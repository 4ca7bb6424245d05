"""The LLM companion in a live agent's loop: what it costs, and how well its score finds repeated actions.

python benchmarks/llm_companion.py [FOLDER]
"""

import sys

import common
import pandas as pd

import planlens as pl
from planlens.probes import scores

TASKS = 18


def main(folder: str = "out/llm-companion") -> None:
    agent = pl.Agent(pl.load_model(common.MODEL), max_steps=10, temperature=0.3)
    arms = {mode: pl.Companion(pl.LLMMonitor(mode=mode)) for mode in ("choice", "free")}
    result = pl.compare_companions(agent, pl.companion_tasks(TASKS), arms, out=folder, batch_size=TASKS)
    print(result)

    verdicts = []
    for number, episode in enumerate(result.episodes["choice"]):
        actions = [line["action"] for line in episode.meta["log"]]
        for step, line in enumerate(episode.meta["log"]):
            if line["checks"][0]["status"] is not None:
                loops = actions[:step].count(actions[step]) >= 2
                verdicts.append({"task": number, "score": line["checks"][0]["score"], "loops": loops})
    table = pd.DataFrame(verdicts)
    auroc = scores.auroc(table["loops"].to_numpy(), table["score"].to_numpy())
    found = scores.Bootstrap(table["task"].to_numpy(), 0)(auroc, "auroc")
    common.show([{"verdicts": len(table), "looping": int(table["loops"].sum())} | found.columns("auroc")])
    print("The paper's overhead is about 11%.")


if __name__ == "__main__":
    main(*sys.argv[1:])
