"""What --dry-run prints: the rough cost of each stage, from rehearsals in which no model is loaded or asked."""

from typing import Any

import pandas as pd

import planlens as pl

Cost = dict[str, float]
COLUMNS = ["episodes", "prompt_tokens", "new_tokens", "requests"]
REHEARSED = 4  # episodes on which a replay's cost is counted


def of_playing(agent: pl.Agent, tasks: list[pl.Environment], batch_size: int) -> Cost:
    """Every task played once with its whole context, and the longest replies that are allowed."""
    rehearsal = pl.dry_run_stress(agent, tasks, policies=["none"], batch_size=batch_size)
    return rehearsal[COLUMNS].sum().to_dict()


def of_replaying(agent: pl.Agent, tasks: list[pl.Environment], **options: Any) -> tuple[Cost, Any]:
    """The cost for all the tasks, scaled up from the solutions of a few. Also the dry run of those few."""
    # A solution can be shorter than the steps before the agent's guard, and would then hold no plan.
    expert = pl.Agent(mode="expert", guard_after=min(1, agent.guard_after), max_steps=agent.max_steps)
    few = pl.dry_run(agent.model, pl.record(expert, tasks[:REHEARSED], progress=False), **options)
    cost = {"episodes": few.episodes, "prompt_tokens": few.computed_tokens, "new_tokens": 0, "requests": 0}
    return times(cost, len(tasks) / few.episodes) | {"requests": few.requests * len(tasks) / few.episodes}, few


def times(cost: Cost, factor: float) -> Cost:
    return {name: count * factor for name, count in cost.items()}


def describe(stages: dict[str, Cost], remote: bool) -> str:
    table = pd.DataFrame.from_dict(stages, orient="index", columns=COLUMNS).round().astype(int)
    table.loc["in all"] = table.sum()
    if not remote:
        table = table.drop(columns="requests")
    return (
        f"{table.map('{:,}'.format).to_string()}\n\n"
        "These counts are rough. They assume that every reply is as long as is allowed, and that every episode of "
        "the model's runs to its end. A local model keeps its cache between steps, so it computes far fewer "
        "prompt tokens than are listed for playing. Nothing was loaded, queued or written."
    )
