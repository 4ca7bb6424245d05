"""A probe for the plan signal, carried to another domain and to another model.

python recipes/transfer.py alfworld.json --target hotpotqa.txt --other-model MODEL --out out/transfer

The source, --target and --other-model may each be the folder of a saved run.
"""

import argparse
from pathlib import Path
from typing import Any

import common
import pandas as pd

import planlens as pl

PAPER = [
    ("ALFWorld to HotpotQA, Llama-3.1-70B", "AUROC 1.000; isotonic recalibration takes F1 from 0.678 to 0.920"),
    ("Llama-3.1-70B to R1-Distill-Llama-70B", "AUROC 0.748 (p = 6e-4); its own probe 1.000, at 89.3°"),
]


def main(args: argparse.Namespace) -> None:
    other = args.other_model or (None if args.files else next(iter(common.second_model(args)), None))
    if args.files and not (args.target or other):
        raise pl.PlanlensError("name something to transfer to, with --target or --other-model")
    source = common.saved(args, args.files) or common.replay(
        args, common.episodes(args.files), args.out / "source", 14, conditions=["strip"]
    )
    states, signal = common.plan_signal(source)
    report = pl.Report("Probe transfer")
    common.describe(report, source, "Source")
    fitting = {"tau": args.tau, "alpha": args.alpha, "keep_before_plan": False}
    summary: dict[str, Any] = {"model": source.provenance["model"]}

    if args.target or not args.files:
        alike = ("model", "layers", "site", "read", "keep_reasoning", "guard_after")
        options = {"conditions": ["strip"]} | {name: source.provenance[name] for name in alike}
        options |= {} if args.target_guard_after is None else {"guard_after": args.target_guard_after}
        target = common.saved(args, args.target) or common.replay(
            args, common.episodes(args.target, "lookup"), args.out / "target", 10, **options
        )
        result = pl.transfer_probe(pl.fit_probe(states, signal, **fitting), *common.plan_signal(target))
        summary["domain"] = section(report, "domain", result, target)

    if other:
        if Path(other, "run.json").exists():
            target = pl.load_run(other)
        elif args.files and Path(args.files[0]).is_dir():
            raise pl.PlanlensError("with a saved source, give --other-model as a saved run of the same episodes")
        else:
            target = common.replay(
                args, common.episodes(args.files), args.out / "other", 14, other, conditions=["strip"]
            )
        theirs, their_signal = common.plan_signal(target)
        # Half of the other model's tasks are held out: neither the probe nor the map sees them.
        held_out = sorted(theirs.rows["task_id"].unique())[::2]
        probe = pl.fit_probe(states.select(~states.rows["task_id"].isin(held_out)), signal, **fitting)
        if theirs.values.shape[2:] != states.values.shape[2:]:
            probe = pl.map_probe(probe, states, theirs)
        result = pl.transfer_probe(probe, theirs.select(task_id=held_out), their_signal)
        summary["other_model"] = section(report, "model", result, target) | {"map": probe.training["mapped_from"]}
        if probe.training["mapped_from"]:
            report.note(
                "The widths differ, so a linear map was fitted on paired states of the training tasks. It shows that "
                "the other model holds what the probe reads, and not that the two share a direction."
            )

    report.heading("The paper")
    report.text("Its scores and its p-value are over all steps. It has no test with the step held fixed.")
    report.table(pd.DataFrame(PAPER, columns=["transfer", "result"]))
    report.save(args.out, summary, overwrite=args.overwrite)


def section(report: pl.Report, name: str, result: Any, target: pl.Run) -> dict[str, Any]:
    report.heading(f"To another {name}")
    common.describe(report, target, "Target")
    report.text(*result.notes)
    report.table(result.table(), "probe is zero-shot, and own is the target's own probe. 95% intervals over tasks.")
    axes = common.panels(2)
    rows = result.predictions.query("predictor == 'probe'")
    axes[0].scatter(rows["label"], rows["value"], s=8, alpha=0.5)
    axes[0].axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    axes[0].set(xlabel="The target's signal", ylabel="The probe's value")
    pl.plot_reliability(result, axes[1])
    report.figure(name, axes[0], "Zero-shot values against the truth, and reliability before and after recalibration.")
    print(f"To another {name}:\n{result}")
    return result.summary() | {"model": target.provenance["model"], "scores": result.scores}


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--target", nargs="+", default=[], help="transcripts of another domain")
    parser.add_argument("--target-guard-after", type=int, help="steps before the guard there (the paper: 4)")
    parser.add_argument("--other-model", help="a second model, to read the source's episodes")
    parser.add_argument("--tau", type=common.tau, help="a number, median, quantile:Q (default 0.8) or best_f1")
    parser.add_argument("--alpha", type=float, nargs="+", default=1.0, help="the penalty, or several to choose among")
    common.run(main, parser)
