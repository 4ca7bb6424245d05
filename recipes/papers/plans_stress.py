"""The live stress test, and whether the offline test would have foretold its outcome."""

from typing import Any

import common
import numpy as np
import pandas as pd
from scipy import stats

import planlens as pl
from papers import plans_figures as paper
from papers.plans_parts import PAPER_STYLE, Plot, finish
from papers.plans_study import Study, has_reasoning
from papers.side_by_side import SideBySide

POLICIES = ["none", "naive", "plan_protected", "probe_gated", "timer", "plan_evicted", "masking", "payback"]
GATED = ["probe_gated", "timer"]  # these need the agent's own probe, which another reader cannot use
ARM = ["policy", "budget"]


def stress(study: Study, table: SideBySide) -> Plot:
    result = study.stress
    study.notes += result.notes
    arms = result.summary[[*ARM, "success", "low", "high", "cost", "reinjections"]]
    arms = arms.join(result.outcomes.groupby(ARM)["steps"].mean(), on=ARM)
    for against in [name for name in ("none", "naive") if name in study.args.policies]:
        tests = result.compare(against).query("policy != 'none'").set_index(ARM)
        arms = arms.join(tests["p_holm"].rename(f"p_against_{against}"), on=ARM)
    table.put_details("stress", arms, "Means for an episode. cost is the bill, and p is corrected by Holm's method.")

    first = arms.drop_duplicates("policy").set_index("policy")
    for policy in first.index:
        table.put_row(policy, first.loc[[policy]], "success", scale=100)
    if "probe_gated" in first.index:
        table.put("reinjections", first.loc["probe_gated", "reinjections"])
    table.leave_out_rest("stress", "left out by --policies")

    (ax,) = common.panels(1, width=9)
    errors = [100 * (first["success"] - first["low"]), 100 * (first["high"] - first["success"])]
    ax.errorbar(first.index, 100 * first["success"], errors, fmt="o", capsize=3, label="yours")
    ax.plot(list(paper.SUCCESS), list(paper.SUCCESS.values()), **PAPER_STYLE)
    ax.set(ylabel="Success, %")
    finish(ax)
    return ax, "Success under each context policy, at the first budget. Bars are 95% intervals over tasks."


def offline(study: Study, table: SideBySide) -> Plot:
    """Each reader scores the episodes that were played with the whole context, as a user would score logs."""
    live = study.stress
    logs = [episode for episode in live.episodes if (episode.meta["policy"], episode.meta["run"]) == ("none", 0)]
    if not logs:
        raise pl.PlanlensError("the offline test reads the episodes of the policy none: add it to --policies")
    policies = [name for name in study.args.policies if name not in GATED]
    success = live.outcomes.pivot_table("success", "environment", ARM)
    options = {"policies": policies, "budgets": study.args.budgets, "keep_reasoning": has_reasoning(logs)}

    lines = []
    axes = common.panels(len(study.readers))
    for ax, (name, reader) in zip(axes, study.readers.items(), strict=True):
        scored = pl.stress(reader, logs, **options, **study.folder(study.first, f"offline-{name}")).outcomes
        scored["environment"] = scored["episode"].map({episode.id: episode.meta["environment"] for episode in logs})
        nats = scored.pivot_table("delta_logprob", "environment", ARM)
        nats, won = nats.align(success, join="inner")
        lines.append({"reader": name, "arms": len(nats.columns), "tasks": len(nats)} | rank_correlation(nats, won))
        draw_arms(ax, nats.mean(), won.mean(), name)
    rows = pd.DataFrame(lines)
    table.put_row("predicts", rows.iloc[:1], "correlation", "read by the agent's own model")
    table.put_details(
        "offline", rows, "Spearman's correlation over policies and budgets, with its interval over tasks."
    )
    return axes[0], "Each point is a policy at one budget."


def rank_correlation(nats: pd.DataFrame, success: pd.DataFrame) -> dict[str, float]:
    """Of the columns' means. Each resample of the tasks serves both tables, so the arms stay paired."""
    sides = nats.to_numpy(float), success.to_numpy(float)

    def of(tasks: Any) -> float:
        means = [side[tasks].mean(axis=0).round(5) for side in sides]  # so that rounding noise breaks no tie
        return stats.spearmanr(*means).statistic if all(map(np.ptp, means)) else np.nan

    draws = np.random.default_rng(0).integers(len(nats), size=(2000, len(nats)))
    low, high = np.percentile([of(tasks) for tasks in draws], [2.5, 97.5]) if len(nats) >= 10 else (np.nan, np.nan)
    return {"correlation": of(np.arange(len(nats))), "low": low, "high": high}


def draw_arms(ax: Any, nats: pd.Series, success: pd.Series, reader: str) -> None:
    for policy, marker in zip(nats.index.unique("policy"), "o^sDvP", strict=False):
        ax.plot(nats[policy], 100 * success[policy], marker, label=policy, alpha=0.7)
    ax.set(xlabel="Offline change, nats a step", ylabel="Live success, %", title=f"Reader: {reader}")
    finish(ax)
    ax.legend(fontsize="small")  # in a frame, or its markers would pass for points
