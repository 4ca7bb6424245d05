"""The paper's probe for the plan signal, under its protocol and under one that can expose a clock.

python recipes/probe.py my_logs.jsonl --model MODEL --out out/probe
python recipes/probe.py out/decay --out out/probe      (the states of a saved run)
"""

import argparse
import json
from pathlib import Path

import common
import pandas as pd

import planlens as pl

# Llama-3.1-70B on 80 ALFWorld tasks, at L32.
PAPER = {"r2": 0.875, "auroc": 0.999, "precision": 0.985, "recall": 0.825, "r2_of_step": 0.978}


def events(path: str) -> dict[str, int | None]:
    try:
        return {name: None if step is None else int(step) for name, step in json.loads(Path(path).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise argparse.ArgumentTypeError(f'{path} must hold JSON such as {{"a": 5, "b": null}} ({error})') from None


def main(args: argparse.Namespace) -> None:
    run = common.saved(args, args.files) or common.replay(
        args, common.episodes(args.files), args.out / "run", 20, conditions=[args.condition]
    )
    states, signal = common.plan_signal(run, args.condition)
    ours = pl.evaluate_probe(states, signal, tau=args.tau, alpha=args.alpha)
    papers = pl.evaluate_probe(states, signal, tau="best_f1", alpha=args.alpha, protocol="paper")
    tuned = pl.evaluate_probe(states, signal, tau=args.tau, alpha=common.PENALTIES)
    ours.probe.save(args.out / "probe.safetensors")

    report = pl.Report("A probe for the plan signal")
    common.describe(report, run)
    report.text(f"Ridge (α = {args.alpha:g}) from one layer's state to the {args.condition} signal's mean over layers.")
    report.heading("With each task kept in one fold")
    report.text(*ours.notes)
    report.table(ours.table(), "Out of fold, with 95% intervals over tasks. For shuffled labels, 95% of the shuffles.")
    axes = common.panels(2)
    pl.plot_probe_sweep(ours, axes[0], metric="r2")
    pl.plot_probe_sweep(ours, axes[1], metric="r2_within_step")
    report.figure("r2", axes[0], f"Each layer on its own. The folds chose layers {ours.chosen_layers}.")
    axes = common.panels(2)
    pl.plot_probe_sweep(ours, axes[0])
    pl.plot_reliability(ours, axes[1])
    report.figure("auroc", axes[0], "AUROC in each layer, and the reliability of the chosen layers' probabilities.")
    summary = ours.summary() | {"episodes": len(run.episodes), "model": run.provenance["model"], "scores": ours.scores}

    if args.events:
        summary["lead_time"] = ours.lead_time(args.events)
        report.table(summary["lead_time"], "Early warning: the first step called inactive, against your events.")

    report.heading("With the penalty chosen inside the folds")
    report.text(f"The same folds, each choosing α among {', '.join(f'{alpha:g}' for alpha in common.PENALTIES)}.")
    report.text(*tuned.notes)
    report.table(tuned.table())
    report.figure("tuned", pl.plot_probe_sweep(tuned, metric="r2_within_step"), "Each layer on its own.")

    report.heading("Under the paper's protocol")
    report.text("Rows are dealt into folds at random, those before the plan included, and τ is chosen by best F1.")
    report.text(*papers.notes)
    report.table(papers.table())
    beside = [(name, value, papers.score(name), ours.score(name)) for name, value in PAPER.items()]
    report.table(
        pd.DataFrame(beside, columns=["score", "the paper", "here, its protocol", "here, by task"]),
        "The paper's figures are for Llama-3.1-70B on its own episodes.",
    )
    report.save(
        args.out,
        summary | {"tuned_alpha": tuned.summary(), "paper_protocol": papers.summary()},
        overwrite=args.overwrite,
    )
    print(f"{ours}\n\nWith the penalty chosen inside the folds:\n{tuned}")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--condition", default="strip", help="whose signal to predict; swap isolates the content")
    parser.add_argument("--tau", type=common.tau, help="a number, median, quantile:Q (default 0.8) or best_f1")
    parser.add_argument("--alpha", type=float, default=1.0, help="the ridge penalty (default 1, the paper's)")
    parser.add_argument(
        "--events", type=events, help="JSON: for each episode, the step where it leaves its plan, or null"
    )
    common.run(main, parser)
