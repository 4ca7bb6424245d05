"""All of "The Cognitive Companion", on one page with the paper's figures beside yours.

python recipes/companion.py --out out/companion                         # on the generated suite, live
python recipes/companion.py --model MODEL --env textcraft --out out/tc  # in an agent that writes freely
python recipes/companion.py --model A --also B C --out out/scale        # for several models
python recipes/companion.py my_logs.jsonl --model MODEL --out out/logs  # detection on transcripts alone

It trains the paper's probe, scores it beside simple baselines, and tries both companions on a live agent.
Add --dry-run to see the cost first, and --remote for NDIF. If a run stops, give the same command again and it resumes.
"""

import argparse
import hashlib
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import common
import torch
from papers import companion_figures, costs
from papers.side_by_side import SideBySide

import planlens as pl

MAX_STEPS = 10
STEP_LIMIT = 7
OVERHEADS = "The monitor's tokens and time over the agent's. Tokens count every prompt in full, cached or not."
ARMS = ["step_limit", "progress", "llm", "probe", "routed"]


def main(args: argparse.Namespace) -> None:
    names = [args.model, *args.also]
    if args.dry_run:
        for name in names:
            print(f"{name}\n{costs.describe(rehearse(args, common.load(args, name)), args.remote)}")
        return

    report, summaries = pl.Report("The Cognitive Companion, beside your results"), {}
    report.text(
        "The paper's figures (arXiv 2604.13759) are for Gemma 4 E4B, on its own tasks and with labels that a model "
        "made. We know the paper from its abstract and from summaries, so the tasks, the prompts and the measure of "
        "repetition here are planlens's own. Lines that start with Control are tests that the paper did not run."
    )
    for name in names:
        summaries[name] = study(args, common.load(args, name), report, args.out / common.folder_name(name))
    also = {name: summaries[name] for name in args.also}
    report.save(args.out, summaries[args.model] | {"model": args.model, "also": also}, overwrite=args.overwrite)


def study(args: argparse.Namespace, model: Any, report: pl.Report, out: Path) -> dict[str, Any]:
    """Measure one model, and add its section to the page: first the table beside the paper, and then the details."""
    table = SideBySide(companion_figures.FIGURES)
    if args.files:
        episodes = logs(args)
    else:
        options = {"runs": args.runs, "out": out / "train"} | play_options(args)
        episodes = pl.record(agent_of(args, model), tasks_of(args)[0], **options)
    trainings = train(args, model, episodes, out)
    companion_figures.put_detection(table, trainings, episodes)
    if args.files:
        table.leave_out_rest("live", "logs cannot be played again. Leave them out for a live run")
    else:
        result, routed_to = play(args, model, trainings["detection"].probe, out)
        passes = None if args.remote else extra_passes(agent_of(args, model), trainings["detection"].probe)
        companion_figures.put_live(table, result, passes)

    report.heading(f"{model.name}, beside the paper")
    table.add_to(report, "detection")
    table.add_to(report, "live")
    print(table)
    report.heading(f"{model.name}, in detail")
    if args.files:
        report.note("the model reads another agent's text here, so these scores are not comparable with the paper's.")
    summary = describe_detection(trainings, report, out) | {"episodes": len(episodes), "figures": table.table}
    summary |= {f"{part}_details": rows for part, rows in table.details.items()}
    if args.files:
        return summary | {"extra_forward_passes": None}
    return summary | describe_live(args, result, routed_to, report, out) | {"extra_forward_passes": passes}


def logs(args: argparse.Namespace) -> list[pl.Episode]:
    return pl.read_episodes(args.files)[: args.limit or (20 if args.quick else None)]


def sizes(args: argparse.Namespace) -> list[int]:
    """The tasks that train the probe, those that decide the routing, and those of the test."""
    usual = (18, 3, 6) if args.quick else (60, 18, 24)
    return [given or count for given, count in zip((args.train, args.pilot, args.limit), usual, strict=True)]


def tasks_of(args: argparse.Namespace) -> list[list[pl.Environment]]:
    """The tasks for each of the `sizes`. No task is in two of them. TextCraft's come in the order of paper.py's."""
    train, pilot, test = sizes(args)
    if args.env == "textcraft":
        goals = pl.textcraft_tasks(test + train + pilot, depths=args.depths, start=args.skip)
        return [goals[:train], goals[train:-test], goals[-test:]]
    starts = [(train, 1000), (pilot, 2000), (test, 0)]
    return [pl.companion_tasks(count, start=args.skip + start) for count, start in starts]


def agent_of(args: argparse.Namespace, model: Any) -> pl.Agent:
    options = {"max_steps": args.max_steps or (6 if args.quick else MAX_STEPS), "temperature": args.temperature}
    options |= {"mode": args.mode, "show_choices": args.mode == "free", "thinking": args.thinking}
    options |= {name: getattr(args, name) for name in ("max_new_tokens", "plan_tokens") if getattr(args, name)}
    return pl.Agent(model, guard_after=args.guard_after, **options)


def play_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"overwrite": args.overwrite, "batch_size": args.batch_size}


def rehearse(args: argparse.Namespace, model: Any) -> dict[str, costs.Cost]:
    if args.files:
        prompts = pl.step_prompts(model, logs(args), progress=False).rows
        count, tokens = prompts["episode"].nunique(), prompts.groupby("episode")["tokens"].max().sum()
        return {"read the logs": {"episodes": count, "prompt_tokens": tokens, "new_tokens": 0, "requests": count}}
    training, pilot, test = (costs.of_playing(agent_of(args, model), some, args.batch_size) for some in tasks_of(args))
    questions = test["episodes"] * agent_of(args, model).max_steps / 2  # the LLM companion asks every 2 steps
    verdicts = costs.times(test, 0.5) | {"episodes": 0, "new_tokens": questions * verdict_tokens(args)}
    return {
        "play, to train the probe": costs.times(training, args.runs),
        "pilot": costs.times(pilot, 2 * ("routed" in args.arms)),
        "test": costs.times(test, 1 + len(args.arms) + bool(random_like(args))),
        "the LLM companion": costs.times(verdicts, "llm" in args.arms),
    }


def random_like(args: argparse.Namespace) -> str | None:
    """The arm whose remedy the control applies at random times."""
    return next((arm for arm in ("probe", "progress", "llm") if arm in args.arms), None)


def verdict_tokens(args: argparse.Namespace) -> int:
    return 20 if args.quick else 80


def train(args: argparse.Namespace, model: Any, episodes: list[pl.Episode], out: Path) -> dict[str, Any]:
    """A probe for the labelled steps, and if the episodes allow it, one for steps that loop soon."""
    # The folder is named for its input, so that one --out can hold live runs and several sets of logs.
    described = repr([[episode.to_dict() for episode in episodes], args.layers, args.labels])
    folder = out / f"training-{hashlib.sha256(described.encode()).hexdigest()[:8]}"
    labels = [pl.LLMMonitor(every=1, mode="choice"), "loop"] if args.labels == "llm" else "loop"
    now = pl.train_companion(model, episodes, labels=labels, layers=args.layers, out=folder, overwrite=args.overwrite)
    now.probe.save(out / "probe.safetensors")
    try:
        soon = pl.train_companion(model, episodes, labels="soon", states=now.states)
    except pl.PlanlensError as error:
        warnings.warn(f"early warning could not be scored: {error}", pl.PlanlensWarning, stacklevel=2)
        return {"detection": now}
    return {"detection": now, "early_warning": soon}


def play(args: argparse.Namespace, model: Any, probe: pl.Probe, out: Path) -> tuple[Any, list[str]]:
    """The live comparison, and the task types on which the pilot switched the routed arm on."""
    agent, (_, pilot, test) = agent_of(args, model), tasks_of(args)
    response = {"mode": "autonomous", "remedy": args.remedy} if args.remedy else {}
    with_probe, routed_to = pl.Companion(pl.ProbeMonitor(probe), **response), []
    if "routed" in args.arms:
        trial = pl.compare_companions(agent, pilot, {"probe": with_probe}, out=out / "pilot", **play_options(args))
        routed_to = trial.helps("probe")
    step_limit = pl.StepLimit(min(STEP_LIMIT, agent.max_steps - 1))
    arms = {
        "step_limit": pl.Companion(step_limit, mode="autonomous", remedy="stop"),
        "progress": pl.Companion(pl.ProgressMonitor(), **response),
        "llm": pl.Companion(pl.LLMMonitor(mode=args.llm_mode, max_new_tokens=verdict_tokens(args)), **response),
        "probe": with_probe,
        "routed": replace(with_probe, task_types=routed_to),
    }
    options = {"random_like": random_like(args), "judge": model if args.judge else None}
    options |= {"out": out / "test"} | play_options(args)
    return pl.compare_companions(agent, test, {name: arms[name] for name in args.arms}, **options), routed_to


def describe_detection(trainings: dict[str, Any], report: pl.Report, out: Path) -> dict[str, Any]:
    now = trainings["detection"]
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
    summary |= {"steps": len(now.predictions), "layer": now.probe.layer}
    return summary | {name: training.scores for name, training in trainings.items()}


def describe_live(
    args: argparse.Namespace, result: Any, routed_to: list[str], report: pl.Report, out: Path
) -> dict[str, Any]:
    _, pilot, test = sizes(args)
    judge = result.judge
    report.text(
        f"Live, on {test} tasks an arm, which can detect an effect of {result.smallest_effect:.2f} standard deviations "
        f"of the paired differences."
    )
    if "routed" in args.arms:
        report.text(f"A pilot on {pilot} other tasks switched routed on for: {', '.join(routed_to) or 'no task type'}.")
    if judge:
        report.text(
            f"As a judge, the model tells good runs from looping ones with an AUROC of {judge['auroc']:.2f}, so its "
            f"ratings {'count' if judge['passed'] else 'are left out'}."
        )
    overheads = ["unknown_verdicts", "token_overhead", "time_overhead"]
    report.table(result.summary.drop(columns=overheads), "Each arm.")
    report.table(result.summary[["arm", *overheads]], OVERHEADS)
    report.figure(f"{out.name}-effects", effects(result.effects), "Cohen's d against no companion, with 95% intervals.")
    report.table(result.effects, "Every effect", folded=True)
    verdicts = agreement(result)
    if "llm" in args.arms:
        report.text(f"Where the LLM companion gave a verdict, it agreed with the loop rule on {verdicts:.0%} of steps.")
    return {
        "arms": result.summary,
        "effects": result.effects,
        "smallest_effect": result.smallest_effect,
        "routed_to": routed_to,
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
    for episode in result.episodes.get("llm", []):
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
    common.add_game_options(parser, ["generated", "textcraft"])
    parser.add_argument("--dry-run", action="store_true", help="print the rough cost; load and queue nothing")
    parser.add_argument("--also", nargs="+", default=[], metavar="MODEL", help="further models")
    parser.add_argument("--mode", choices=["choice", "free"], help="the agent's; by default the tasks' own")
    parser.add_argument("--llm-mode", choices=["choice", "free"], default="free", help="the LLM companion's")
    parser.add_argument("--temperature", type=float, default=0.3)
    parser.add_argument("--train", type=int, help="tasks that train the probe (default 60)")
    parser.add_argument("--pilot", type=int, help="tasks that decide the routing (default 18)")
    parser.add_argument("--runs", type=int, default=1, help="of each training task; several score failure within it")
    parser.add_argument("--labels", choices=["loop", "llm"], default="loop", help="a rule, or as in the paper a model")
    parser.add_argument("--arms", type=common.names_among(ARMS), default=ARMS, help=f"some of {','.join(ARMS)}")
    parser.add_argument("--remedy", help="such as forbid; by default guidance is whispered, as in the paper")
    parser.add_argument("--no-judge", dest="judge", action="store_false", help="do not have the model rate the runs")
    parser.set_defaults(guard_after=None)  # a live agent is asked for its plan only with --guard-after
    common.run(main, parser)
