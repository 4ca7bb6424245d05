"""Whether a plan persists at all: what it leaves in later tokens once it can no longer be attended to.

python recipes/carry_over.py --out out/carry                              # the errand task
python recipes/carry_over.py my_logs.jsonl --model MODEL --out out/carry
"""

import argparse

import common

import planlens as pl


def main(args: argparse.Namespace) -> None:
    episodes = pl.read_episodes(args.files) if args.files else common.errands(args.limit or 40)
    options = {"layers": args.layers, "max_offset": args.max_offset, "limit": args.limit or (8 if args.quick else 40)}
    result = pl.carry_over(common.load(args), episodes, **options, **common.plan_place(args))
    print(result)

    report, count = pl.Report("Carry-over"), result.steps["episode"].nunique()
    report.text(
        f"{result.provenance['model']} read {count} {'episodes' if args.files else 'errands'}. At each step "
        "the plan is in view, or hidden late (from the observation before the step), or hidden always (from every "
        "token after it). Positions are kept. What separates the last two is what the plan left in later tokens."
    )
    report.note(*result.verdicts)
    for span in result.steps["span"].unique():
        left, right = common.panels(2)
        pl.plot_carry_over(result.summary, left, span=span)
        pl.plot_carry_over(result.summary, right, span=span, value="gap")
        report.figure(span, left, "Any text leaves something in later states, so a gap alone shows no stored plan.")
    report.heading("Does behaviour follow the hidden plan?")
    report.table(result.behaviour, "The recorded action's gain in log-probability, in nats, over a swapped plan.")
    report.heading("Eviction against deletion")
    ours = result.summary.query("text == 'plan'").pivot(index=["span", "offset"], columns="measure", values="mean")
    report.table(
        ours[["deleted", "logprob_visible", "logprob_late", "logprob_deleted"]].reset_index(),
        "Hiding late is what evicting keys and values does. The distance is from the run with the exchange deleted.",
    )
    report.table(result.summary, "Every measure", folded=True)
    summary = {"model": result.provenance["model"], "episodes": count, "verdicts": result.verdicts}
    report.save(args.out, summary | {"behaviour": result.behaviour, "curves": result.summary})


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--max-offset", type=int, default=5)
    common.run(main, parser)
