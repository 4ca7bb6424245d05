"""Several models on one axis of relative depth.

python recipes/panel.py my_logs.jsonl --model A --other-model B --other-model C --out out/panel
python recipes/panel.py out/run-a out/run-b --out out/panel      (saved runs)
"""

import argparse
from pathlib import Path

import common
import pandas as pd

import planlens as pl

COLUMNS = ["model", "signal_at_1", "decay_factor", "peak_layer", "peak_depth"]
PAPER = [("Llama-3.1-70B", 0.453, 4.1, "L32 of 80", 0.4), ("Llama-3.1-8B", 0.382, 10.9, "L12 of 32", 0.375)]


def main(args: argparse.Namespace) -> None:
    if args.files and all(Path(name).is_dir() for name in args.files):
        runs = [common.saved(args, [name]) for name in args.files]
    else:
        others = args.other_model or common.second_model(args)
        runs = [
            common.replay(
                args, common.episodes(args.files), args.out / f"run-{i}", 8, name, conditions=["strip", "swap"]
            )
            for i, name in enumerate([args.model, *others])
        ]
    for name in ("site", "read", "guard_after"):
        if len({run.provenance[name] for run in runs}) > 1:
            raise pl.PlanlensError(f"these runs differ in their {name} as well as their model: replay them alike")
    shared = set.intersection(*(set(run.episodes["episode"]) for run in runs))
    conditions = [name for name in ("strip", "swap") if all(name in run.conditions for run in runs)]
    if not shared or not conditions:
        raise pl.PlanlensError("these runs share no episode, or neither strip nor swap: replay the same input in each")

    report = pl.Report("Models side by side")
    report.text(f"Every figure is for the {len(shared)} episodes that all the runs share.")
    for run in runs:
        common.describe(report, run)
    summary = {}
    for condition in conditions:
        (by_depth, by_step), curves, lines = common.panels(2), [], []
        for number, run in enumerate(runs):
            name = Path(run.provenance["model"]).name
            name += f" ({number})" * (name in [line[0] for line in lines])
            signal = run.signal[run.signal["episode"].isin(shared) & (run.signal["condition"] == condition)]
            ends = {"embed": 0.0, "final_norm": 1.0}
            profile = pl.layer_sweep(signal)
            profile["depth"] = [ends[x] if x in ends else (x + 1) / run.provenance["blocks"] for x in profile["layer"]]
            colour = f"C{number}"
            by_depth.plot(profile["depth"], profile["mean"], color=colour, label=name)
            by_depth.fill_between(profile["depth"], profile["low"], profile["high"], color=colour, alpha=0.18, lw=0)
            curves.append(pl.decay(signal).assign(condition=name).query("1 <= offset <= 10"))
            peak, factor = profile.loc[profile["mean"].idxmax()], pl.decay_factor(signal)["factor"].mean()
            lines.append((name, profile["mean"].mean(), factor, peak["layer"], peak["depth"]))
        pl.plot_decay(pd.concat(curves), by_step, log=True)
        for band, line, drawn in zip(by_depth.collections, by_depth.lines, by_step.lines, strict=True):
            band.set_facecolor(drawn.get_color())  # one colour for each model in both panels
            line.set_color(drawn.get_color())
        by_depth.set(xlabel="Relative depth", ylabel="Distance at +1")
        by_depth.spines[["top", "right"]].set_visible(False)
        summary[condition] = pd.DataFrame(lines, columns=COLUMNS)
        report.heading(condition)
        report.figure(
            condition, by_depth, "Block l of n lies at depth (l + 1) / n. Bands are 95% intervals over tasks."
        )
        report.table(summary[condition])
        print(f"{condition}:\n{summary[condition].to_string(index=False)}")
    report.heading("The paper")
    report.table(pd.DataFrame(PAPER, columns=COLUMNS), "strip, on its own ALFWorld episodes. Its L32 is our layer 31.")
    report.save(args.out, summary | {"episodes": len(shared)}, overwrite=args.overwrite)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--other-model", action="append", help="another model; give it once for each")
    common.run(main, parser)
