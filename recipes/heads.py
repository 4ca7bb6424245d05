"""Which heads write the plan's signal, and whether patching them matters more than patching random ones.

Half the tasks choose the layer, the probe and the heads. The other half check them.

python recipes/heads.py --out out/heads                             # the errand task
python recipes/heads.py my_logs.jsonl --model MODEL --out out/heads
"""

import argparse
from typing import Any

import common

import planlens as pl


def main(args: argparse.Namespace) -> None:
    model, (train, test), place = common.load(args), common.halves(args), common.plan_place(args)
    run = common.replay(args, train, args.out / "replay", 0, model, conditions=[args.condition], limit=None, **place)
    layer = common.peak_layer(run) if args.layer is None else args.layer
    probe = pl.fit_probe(*common.plan_signal(run, args.condition), layers=[layer], folds=3)
    options = {"layer": layer, "condition": args.condition, "max_offset": args.max_offset, **place}

    report, summary = pl.Report("Head attribution"), {"model": model.name, "layer": layer, "condition": args.condition}
    common.describe(report, run, "The half that chooses")
    for name, direction in [("difference", None), ("probe", probe)]:
        result = pl.attribute_heads(model, train, direction=direction, **options, **common.folder(args, name))
        check = pl.patch_heads(
            model, test, result.top(3), direction=direction, **options, **common.folder(args, f"{name}-patched")
        )
        top, random = check.iloc[0], check["recovered"][1:]
        summary[name] = {
            "top3": result.top(3),
            "top3_share": result.top_share(3),
            "top3_share_in_layer": result.top_share(3, layer),
            "reconstruction_error": result.reconstruction_error,
            "patching": top[["recovered", "low", "high", "withheld", "p"]].to_dict() | {"random": random.mean()},
            "parts": result.writes.groupby("part")["write"].sum().div(result.steps["total"].sum()).to_dict(),
        }
        report.heading(
            f"The {args.condition} difference at layer {layer}, along {'the probe' if direction else 'itself'}"
        )
        report.text(
            f"The top 3 of {len(result.heads)} heads carry {result.top_share(3):.0%} of all heads' writes. The parts "
            f"add up to the state with a relative error of {result.reconstruction_error:.1g}. On {len(test)} other "
            f"episodes, patching those heads recovers {top['recovered']:.1%} of the difference, and random heads of "
            f"the same layers {random.mean():.1%} (p = {top['p']:.3g})."
        )
        left, right = common.panels(2)
        pl.plot_heads(result.heads, left)
        pl.plot_heads(result.heads, right, value="attention")
        report.figure(name, left, f"Means over the steps from +1 to +{result.steps['offset'].max()}.")
        report.table(result.heads.head(8), "The top heads.")
        report.figure(f"{name}_attention", attention_by_step(result), "The top heads' attention to the plan.")
    report.save(
        args.out,
        summary | {key: summary["difference"][key] for key in ("reconstruction_error", "top3_share")},
        overwrite=args.overwrite,
    )


def attention_by_step(result: Any) -> Any:
    (ax,) = common.panels(1)
    for layer, head in result.top(3):
        rows = result.writes[
            result.writes["layer"].eq(layer).fillna(False) & result.writes["head"].eq(head).fillna(False)
        ]
        ax.plot(rows.groupby("offset")["attention"].mean(), marker="o", label=f"layer {layer}, head {head}")
    ax.plot(result.steps.groupby("offset")["plan_share_of_tokens"].mean(), "--", color="grey", label="even attention")
    ax.set(xlabel="Steps from the plan", ylabel="Attention to the plan", xticks=result.steps["offset"].unique())
    ax.legend(frameon=False)
    return ax


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--layer", type=int, help="the layer whose state is split; by default the signal's peak")
    parser.add_argument(
        "--condition", default="strip", help="the run to compare with; swap isolates the plan's content"
    )
    parser.add_argument("--max-offset", type=int, default=5)
    common.run(main, parser)
