"""The figures of "The Cognitive Companion" (arXiv 2604.13759), and where the user's are found in the results."""

from typing import Any

from papers.side_by_side import NOT_RUN, Figure, SideBySide

_BY_PART = {
    "detection": [
        ("auroc", "AUROC of the probe for steps that loop", "0.840, on 35 model-labelled steps"),
        ("auroc_repeated_action", "Control: AUROC of counting repeated actions", NOT_RUN),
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
        ("success_random", "Control: success with the probe's advice at random times, %", NOT_RUN),
        ("success_step_limit", "Control: success with a step limit, %", NOT_RUN),
    ],
}
FIGURES = [
    Figure(key, part, description, paper) for part, lines in _BY_PART.items() for key, description, paper in lines
]


def put_detection(table: SideBySide, trainings: dict[str, Any]) -> None:
    labels = "a rule made these labels: the action has already occurred twice"
    table.put_score("auroc", trainings["detection"], "auroc", note=labels)
    table.put_score("auroc_repeated_action", trainings["detection"], "auroc", "repeated action")
    if "early_warning" in trainings:
        table.put_score("auroc_early", trainings["early_warning"], "auroc")
        table.put_score("auroc_early_repeated_action", trainings["early_warning"], "auroc", "repeated action")
    table.leave_out_rest("detection", "too few steps come just before a loop")


def put_live(table: SideBySide, result: Any, extra_passes: int | None) -> None:
    arms = result.summary.set_index("arm")
    table.put("repetition_none", arms.loc["none", "repetition"])
    table.put("repetition_llm", arms.loc["llm", "repetition"])
    table.put("overhead_llm", 100 * arms.loc["llm", "token_overhead"])
    if extra_passes is None:
        table.leave_out("extra_passes", "a server's passes cannot be counted")
    else:
        table.put("extra_passes", extra_passes)
    for arm in ("none", "probe", "llm", "random", "step_limit"):
        note = "" if arm == "none" else f"{arms.loc[arm, 'rescued']} runs rescued, {arms.loc[arm, 'harmed']} harmed"
        table.put(f"success_{arm}", 100 * arms.loc[arm, "success"], note)

    if not result.judge["passed"]:
        table.leave_out_rest("live", "as a judge, the model could not tell good runs from looping ones")
        return
    quality = result.effects.query("measure == 'quality'")
    for arm in ("probe", "llm"):
        table.put_row(f"quality_{arm}", quality[(quality["arm"] == arm) & (quality["task_type"] == "all")], "d")
    for kind in ("loop_prone", "drift_prone", "structured"):
        table.put_row(f"quality_{kind}", quality[(quality["arm"] == "probe") & (quality["task_type"] == kind)], "d")
