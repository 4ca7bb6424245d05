"""The main analysis of "Plans Don't Persist": how the plan's signal decays, beside the controls.

python recipes/decay.py my_logs.jsonl --model MODEL --out out/decay
"""

import argparse

import common
import pandas as pd

import planlens as pl


def main(args: argparse.Namespace) -> None:
    # pl.replay with the command line's options. It writes signal.csv and report.html.
    conditions = ["strip", "filler", "shuffle", "swap"]
    run = common.replay(args, common.episodes(args.files), args.out, 6, conditions=conditions, behaviour=args.behaviour)

    # An exchange with no plan in it, against no exchange: what the bare curve owes to any text at all.
    empty = [run.compare("filler", "strip")] if {"filler", "strip"} <= {*run.conditions} else []
    signal = pd.concat([run.signal, *empty])
    profile = pl.layer_sweep(signal, offset=1)
    tables = {
        "curve": pl.decay(signal),
        "decay_factor": pl.decay_factor(signal),
        "peak_layer": profile.loc[profile.groupby("condition", sort=False)["mean"].idxmax()],
    }
    if "task_type" in run.episodes:
        tables["decay_factor_by_task_type"] = pl.decay_factor(run, by="task_type")
    if args.behaviour:
        tables["delta_logprob"] = pl.decay(run, value="delta_logprob")
        tables["kl"] = pl.decay(run, value="kl")

    summary = {
        "model": run.provenance["model"],
        "episodes": len(run.episodes),
        "tasks": run.episodes["task_id"].nunique(),
        "left_out": len(run.skipped),
        "noise_floor": run.noise_floor.groupby("episode")["distance"].mean().max(),
    }
    run.report().save(args.out, summary | tables, overwrite=args.overwrite)
    print(tables["decay_factor"].to_string(index=False))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--behaviour", action="store_true", help="also score the recorded actions")
    common.run(main, parser)
