"""Dose and response of steering along the plan's direction, beside random directions.

Half the tasks give the direction, the layers and the top heads. The other half are steered: through the residual
stream, through the top heads alone, and only where a probe says that the plan has faded.

python recipes/steering.py --out out/steering                             # the errand task, offline and live
python recipes/steering.py my_logs.jsonl --model MODEL --out out/steering  # offline
"""

import argparse

import common
import numpy as np
import pandas as pd

import planlens as pl

GATE_RATE = 0.3


def main(args: argparse.Namespace) -> None:
    model, (train, test), place = common.load(args), common.halves(args), common.plan_place(args)
    run = common.replay(args, train, args.out / "replay", 0, model, conditions=["strip"], limit=None, **place)
    peak, (states, signal) = common.peak_layer(run), common.plan_signal(run)
    probe, after = pl.fit_probe(states, signal, layers=[peak], folds=3), states.select("offset >= 1")
    direction = (
        probe if args.direction == "probe" else pl.paired_diff(after, run.activations("strip").select("offset >= 1"))
    )
    top = pl.attribute_heads(
        model, train, layer=peak, direction=direction, condition="strip", max_offset=5, **place
    ).top(3)
    routes = {
        "residual": {
            "layers": [peak] if args.quick else sorted({min(run.layers, key=lambda x: abs(x - peak / 2)), peak})
        },
        "top heads": {"layers": [peak], "heads": top},
        "gated": {"layers": [peak], "probe": probe},
    }
    subjects = {"offline": ([e.with_messages(e.messages[: e.steps[: args.steps][-1] + 1]) for e in test], place)}
    if not args.files:
        subjects["live"] = pl.errand_tasks(len(test), start=1000), {}

    report, tables = pl.Report("Steering"), []
    common.describe(report, run, "The half that gives the direction")
    report.text(
        f"The direction is the {args.direction}'s, and the top heads are {top}. It is added at the last prompt token "
        f"and the reply's, under the policy {args.policy}. Bands are 95% intervals over {len(test)} other tasks."
    )
    options = {"strengths": args.strengths or ([0.5, 2] if args.quick else [0.1, 0.25, 0.5, 1, 2])}
    options |= {"policy": args.policy, "overwrite": args.overwrite}
    for test_name, (tasks, more) in subjects.items():
        report.heading(test_name.capitalize())
        axes = common.panels(len(routes))
        routes["gated"]["threshold"] = gate_threshold(probe, after, args.steps if test_name == "offline" else None)
        for ax, (route, how) in zip(axes, routes.items(), strict=True):
            table = pl.steer(model, tasks, direction, out=args.out / test_name / route, **how, **options, **more)
            pl.plot_steering(table, ax).set_title(route.capitalize())
            tables.append(table.assign(test=test_name, route=route))
        report.figure(test_name, axes[0])
        report.table(pd.concat(tables[-len(routes) :]).drop(columns="test"), "Every setting", folded=True)
    report.heading("Damage")
    axes = common.panels(2)
    for ax, table in zip(axes, tables, strict=False):
        pl.plot_steering(table, ax, value="damage").set_title(table["route"][0].capitalize())
    report.figure("damage", axes[0], "The loss of log-probability on a few plain sentences.")
    summary = {"model": model.name, "tasks": len(test), "direction": args.direction, "top_heads": top}
    report.save(args.out, summary | {"sweep": pd.concat(tables)}, overwrite=args.overwrite)


def gate_threshold(probe: pl.Probe, states: pl.Activations, steps: int | None) -> float:
    """The value under which the gate fires. The signal fades, so only the first `steps`, which are tested, set it."""
    if steps is not None and states.rows["step"].min() < steps:
        states = states.select(f"step < {steps}")
    return float(np.quantile(probe.predict(states), GATE_RATE))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--direction", choices=["probe", "difference"], default="probe")
    parser.add_argument("--strengths", type=float, nargs="+", help="in residual norms")
    parser.add_argument("--policy", default="none", help="the context policy under which to steer")
    parser.add_argument("--steps", type=int, default=7, help="the first steps of each episode to score offline")
    common.run(main, parser)
