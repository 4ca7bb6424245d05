"""The Cognitive Companion: train its probe, score it beside the baselines, and try it on a live agent.

python recipes/companion.py --out out/companion                         # on the generated suite, live
python recipes/companion.py --model A --also B C --out out/scale        # for several models
python recipes/companion.py my_logs.jsonl --model MODEL --out out/logs  # detection on transcripts alone
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import common
import torch

import planlens as pl

MAX_STEPS, STEP_LIMIT = 10, 7


def main(args: argparse.Namespace) -> None:
    report, summaries = pl.Report("The Cognitive Companion"), {}
    for name in [args.model, *args.also]:
        model, out = common.load(args, name), args.out / re.sub(r"\W+", "-", name).strip("-")
        report.heading(name)
        summaries[name] = on_logs(args, model, report, out) if args.files else live(args, model, report, out)
    report.save(
        args.out,
        summaries[args.model] | {"model": args.model, "also": {n: summaries[n] for n in args.also}},
        overwrite=args.overwrite,
    )


def on_logs(args: argparse.Namespace, model: Any, report: pl.Report, out: Path) -> dict[str, Any]:
    episodes = pl.read_episodes(args.files)[: args.limit or (20 if args.quick else None)]
    report.note("the model reads another agent's text here, so these scores are not comparable with the paper's 0.840.")
    return detection(args, model, episodes, report, out)[1] | {"extra_forward_passes": None}


def detection(
    args: argparse.Namespace, model: Any, episodes: Any, report: pl.Report, out: Path
) -> tuple[Any, dict[str, Any]]:
    now = pl.train_companion(model, episodes, labels="loop", layers=args.layers)
    now.probe.save(out / "probe.safetensors")
    trainings = {"detection": now}
    try:
        trainings["early_warning"] = pl.train_companion(model, episodes, labels="soon", states=now.states)
    except pl.PlanlensError as error:
        report.note(f"early warning could not be scored: {error}.")
    for ax, (name, training) in zip(axes := common.panels(len(trainings)), trainings.items(), strict=True):
        report.text(training.description)
        report.table(training.table(), "Out of fold. Thresholds are set inside the folds for 5% false alarms a step.")
        ax.errorbar(training.sweep["layer"], training.sweep["value"], marker="o", label="probe")
        for predictor, style in [("repeated action", "--"), ("step index", ":")]:
            ax.axhline(training.score("auroc", predictor), linestyle=style, color="grey", label=predictor)
        ax.set(xlabel="Layer", ylabel="AUROC", title=name.replace("_", " ").capitalize())
        ax.legend(frameon=False)
    report.figure(f"{out.name}-layers", axes[0])
    summary = {"auroc": now.score(), "auroc_text_baseline": now.score("auroc", "repeated action")}
    summary |= {"episodes": len(episodes), "steps": len(now.predictions), "layer": now.probe.layer}
    return now, summary | {name: training.scores for name, training in trainings.items()}


def live(args: argparse.Namespace, model: Any, report: pl.Report, out: Path) -> dict[str, Any]:
    sizes = (18, 3, 6) if args.quick else (60, 18, 24)
    train, pilot, test = (
        given or usual for given, usual in zip((args.train, args.pilot, args.limit), sizes, strict=True)
    )
    steps = 6 if args.quick else MAX_STEPS
    agent = pl.Agent(
        model, mode=args.mode, show_choices=args.mode == "free", max_steps=steps, temperature=args.temperature
    )
    options = {"overwrite": args.overwrite, "batch_size": 24}
    episodes = pl.record(agent, pl.companion_tasks(train, start=1000), out=out / "train", **options)
    training, summary = detection(args, model, episodes, report, out)

    probe = pl.Companion(pl.ProbeMonitor(training.probe))
    trial = pl.compare_companions(
        agent, pl.companion_tasks(pilot, start=2000), {"probe": probe}, out=out / "pilot", **options
    )
    arms = {
        "step_limit": pl.Companion(pl.StepLimit(min(STEP_LIMIT, steps - 1)), mode="autonomous", remedy="stop"),
        "llm": pl.Companion(pl.LLMMonitor(mode=args.llm_mode, max_new_tokens=20 if args.quick else 80)),
        "probe": probe,
        "routed": replace(probe, task_types=trial.helps("probe")),
    }
    result = pl.compare_companions(
        agent, pl.companion_tasks(test), arms, random_like="probe", judge=model, out=out / "test", **options
    )
    print(result)

    judge, passes = result.judge, None if args.remote else extra_passes(agent, training.probe)
    routed = ", ".join(trial.helps("probe")) or "no task type"
    report.text(
        f"Live, on {test} tasks an arm, which can detect an effect of {result.smallest_effect:.2f} standard deviations "
        f"of the paired differences. Extra passes made by the probe: {'not counted' if passes is None else passes}. "
        f"A pilot on {pilot} other tasks switched the routed arm on for: {routed}. "
        f"As a judge, the model tells good runs from looping ones with an AUROC of {judge['auroc']:.2f}, so its "
        f"ratings {'count' if judge['passed'] else 'are left out'}."
    )
    costs = ["unknown_verdicts", "token_overhead", "time_overhead"]
    report.table(result.summary.drop(columns=costs), "Each arm.")
    report.table(result.summary[["arm", *costs]], "Overheads are the monitor's tokens and time over the agent's.")
    report.figure(f"{out.name}-effects", effects(result.effects), "Cohen's d against no companion, with 95% intervals.")
    report.table(result.effects, "Every effect", folded=True)
    verdicts = agreement(result)
    report.text(f"Where the LLM companion gave a verdict, it agreed with the loop rule on {verdicts:.0%} of steps.")
    return summary | {
        "extra_forward_passes": passes,
        "arms": result.summary,
        "effects": result.effects,
        "smallest_effect": result.smallest_effect,
        "routed_to": trial.helps("probe"),
        "judge": judge,
        "llm_agreement_with_rule": verdicts,
    }


def extra_passes(agent: pl.Agent, probe: pl.Probe) -> int:
    """Passes through the model with a probe that never raises an alarm, less those with no companion."""
    counts = []

    def count(module: torch.nn.Module, inputs: Any) -> None:
        counts[-1] += isinstance(module, torch.nn.Embedding)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        for companion in (None, pl.Companion(pl.ProbeMonitor(probe, threshold=1))):
            counts.append(0)
            pl.record(replace(agent, companion=companion, max_steps=3), pl.companion_tasks(3), progress=False)
    return counts[1] - counts[0]


def agreement(result: Any) -> float:
    same = []
    for episode in result.episodes["llm"]:
        actions = [line["action"] for line in episode.meta["log"]]
        for step, line in enumerate(episode.meta["log"]):
            if (status := line["checks"][0]["status"]) not in (None, "UNKNOWN"):
                same.append((status != "ON_TRACK") == (actions[:step].count(actions[step]) >= 2))
    return sum(same) / len(same) if same else float("nan")


def effects(table: Any) -> Any:
    axes = common.panels(2)
    for ax, measure in zip(axes, ("repetition", "success"), strict=True):
        for shift, (kind, rows) in enumerate(table[table["measure"] == measure].groupby("task_type")):
            places = [place + 0.15 * shift - 0.22 for place in range(len(rows))]
            (marks,) = ax.plot(rows["d"], places, "o", markersize=4, label=kind)
            ax.hlines(places, rows["low"], rows["high"], color=marks.get_color(), linewidth=1)
        ax.axvline(0, color="grey", linewidth=0.5)
        ax.set_yticks(range(table["arm"].nunique()), table["arm"].unique())
        ax.set(xlabel=f"Effect on {measure}")
    axes[1].legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return axes[0]


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--also", nargs="+", default=[], metavar="MODEL", help="further models")
    parser.add_argument("--mode", choices=["choice", "free"], default="choice", help="the agent's")
    parser.add_argument("--llm-mode", choices=["choice", "free"], default="free", help="the LLM companion's")
    parser.add_argument("--temperature", type=float, default=0.3)
    parser.add_argument("--train", type=int, help="tasks that train the probe (default 60)")
    parser.add_argument("--pilot", type=int, help="tasks that decide the routing (default 18)")
    common.run(main, parser)
