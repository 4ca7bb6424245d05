"""The figures of "The Cognitive Companion" (arXiv 2604.13759), and where the user's are found in the results."""

from typing import Any

import common
import numpy as np
import pandas as pd
from scipy import stats

import planlens as pl
from papers.side_by_side import NOT_RUN, Figure, SideBySide

PREDICTORS = ["probe", "progress", "repeated action"]
_BY_PART = {
    "detection": [
        ("auroc", "AUROC of the probe for steps in trouble", "0.840, on 35 model-labelled steps"),
        ("auroc_repeated_action", "Control: AUROC of counting repeated actions", NOT_RUN),
        ("auroc_within_task", "Control: the probe's AUROC within a task", NOT_RUN),
        ("auroc_early", "Control: AUROC of a probe for steps that loop soon", NOT_RUN),
        ("auroc_early_repeated_action", "Control: the same for counting repeated actions", NOT_RUN),
    ],
    "live": [
        ("repetition_none", "Repetition with no companion", "0.367"),
        ("repetition_llm", "Repetition with the LLM companion", "0.176"),
        ("overhead_llm", "Overhead of the LLM companion, % of the agent's tokens", "about 11"),
        ("extra_passes", "Extra passes through the model for the probe companion", "0"),
        ("quality_probe", "Effect of the probe companion on judged quality, Cohen's d", "+0.471"),
        ("quality_llm", "Effect of the LLM companion on judged quality, Cohen's d", "+0.047"),
        ("quality_loop_prone", "The probe companion's effect on tasks that invite loops", "+0.61"),
        ("quality_drift_prone", "The probe companion's effect on tasks that invite drift", "+0.44"),
        ("quality_structured", "The probe companion's effect on structured tasks", "zero or below"),
        ("success_none", "Control: success with no companion, %", NOT_RUN),
        ("success_probe", "Control: success with the probe companion, %", NOT_RUN),
        ("success_llm", "Control: success with the LLM companion, %", NOT_RUN),
        ("success_progress", "Control: success with the progress monitor, %", NOT_RUN),
        ("success_random", "Control: success with the remedy at random times, %", NOT_RUN),
        ("success_step_limit", "Control: success with a step limit, %", NOT_RUN),
    ],
}
FIGURES = [
    Figure(key, part, description, paper) for part, lines in _BY_PART.items() for key, description, paper in lines
]


def put_detection(table: SideBySide, trainings: dict[str, Any], episodes: list[pl.Episode]) -> None:
    labels = f"labels: {trainings['detection'].probe.training['labels']}"
    table.put_score("auroc", trainings["detection"], "auroc", note=labels)
    within = within_tasks(trainings["detection"].predictions, episodes)
    table.put_row("auroc_within_task", within.query("finds == 'the label' and predictor == 'probe'"), "auroc")
    caption = "AUROC within a task. Failure is compared at equal steps, since failed runs are longer."
    table.put_details("detection", within, caption)
    table.put_score("auroc_repeated_action", trainings["detection"], "auroc", "repeated action")
    if "early_warning" in trainings:
        table.put_score("auroc_early", trainings["early_warning"], "auroc")
        table.put_score("auroc_early_repeated_action", trainings["early_warning"], "auroc", "repeated action")
    table.leave_out_rest("detection", "too few steps come just before a loop")


def within_tasks(predictions: pd.DataFrame, episodes: list[pl.Episode]) -> pd.DataFrame:
    """Each predictor's AUROC among the steps of one task. Pooled over tasks, it may only tell which tasks are hard."""
    runs = pd.DataFrame([(e.id, e.task or e.id, e.meta.get("success")) for e in episodes])
    steps = predictions.merge(runs.set_axis(["episode", "task_id", "success"], axis=1))
    contrasts = {
        "the label": (steps["label"], ~steps["label"], ["task_id"], PREDICTORS),
        "failure": (steps["success"].eq(False), steps["success"].eq(True), ["task_id", "step"], ["label", *PREDICTORS]),
    }
    lines = []
    for name, (positive, negative, alike, predictors) in contrasts.items():
        pairs = steps[positive].merge(steps[negative], on=alike, suffixes=("", " negative"))
        for predictor in predictors if len(pairs) else []:
            order = np.sign(pairs[predictor].astype(float) - pairs[f"{predictor} negative"].astype(float))
            tasks = ((order + 1) / 2).groupby(pairs["task_id"]).mean().reset_index(name="auroc")
            (mean,) = common.task_mean(tasks.assign(episode=tasks["task_id"]), "auroc").to_dict("records")
            lines.append([name, predictor, len(tasks), *np.clip([mean["mean"], mean["low"], mean["high"]], 0, 1)])
    return pd.DataFrame(lines, columns=["finds", "predictor", "tasks", "auroc", "low", "high"])


def success_gains(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Paired by task. The interval is Student's with a win and a loss added, and p is McNemar's."""
    success = outcomes.pivot(index="environment", columns="arm", values="success").dropna().astype(float)
    lines = []
    for against in success.columns.intersection(["none", "random"]):
        for arm in success.columns.difference(["none", against]):
            gains = success[arm] - success[against]
            interval = stats.ttest_1samp([*gains, -1, 1], 0).confidence_interval()
            p = stats.binomtest(gains.gt(0).sum(), gains.ne(0).sum()).pvalue if gains.any() else 1.0
            lines.append([arm, against, *(100 * np.clip([gains.mean(), *interval], -1, 1)), p])
    return pd.DataFrame(lines, columns=["arm", "against", "points", "low", "high", "p"])


def put_live(table: SideBySide, result: Any, extra_passes: int | None) -> None:
    arms = result.summary.set_index("arm")
    table.put("repetition_none", arms.loc["none", "repetition"])
    if "llm" in arms.index:
        table.put("repetition_llm", arms.loc["llm", "repetition"])
        table.put("overhead_llm", 100 * arms.loc["llm", "token_overhead"])
    table.put_details("live", success_gains(result.outcomes), "The gain in success, in points.")
    if extra_passes is None:
        table.leave_out("extra_passes", "a server's passes cannot be counted")
    else:
        table.put("extra_passes", extra_passes)
    for arm in arms.index.drop("routed", errors="ignore"):
        note = "" if arm == "none" else f"{arms.loc[arm, 'rescued']} runs rescued, {arms.loc[arm, 'harmed']} harmed"
        table.put(f"success_{arm}", 100 * arms.loc[arm, "success"], note)

    if result.judge and result.judge["passed"]:
        put_quality(table, result)
    failed = "as a judge, the model could not tell good runs from looping ones, or " * (result.judge is not None)
    table.leave_out_rest("live", f"{failed}this run left it out")


def put_quality(table: SideBySide, result: Any) -> None:
    quality = result.effects.query("measure == 'quality'")
    for arm in {"probe", "llm"} & {*quality["arm"]}:
        table.put_row(f"quality_{arm}", quality[(quality["arm"] == arm) & (quality["task_type"] == "all")], "d")
    for kind in ("loop_prone", "drift_prone", "structured"):
        if len(rows := quality[(quality["arm"] == "probe") & (quality["task_type"] == kind)]):
            table.put_row(f"quality_{kind}", rows, "d")
