"""Whether a plan persists at all: what it leaves in later tokens once it can no longer be attended to.

python recipes/carry_over.py --out out/carry                              # the errand task
python recipes/carry_over.py my_logs.jsonl --model MODEL --out out/carry
"""

import argparse
from dataclasses import replace
from typing import Any

import common
import numpy as np
import pandas as pd
from scipy import special

import planlens as pl


def main(args: argparse.Namespace) -> None:
    episodes = pl.read_episodes(args.files) if args.files else common.errands(args.limit or 40)
    options = {"layers": args.layers, "max_offset": args.max_offset, "limit": args.limit or (8 if args.quick else 40)}
    model = common.load(args)
    result = pl.carry_over(model, episodes, **options, **common.plan_place(args), **common.folder(args, "carry-over"))
    print(result)

    report = result.report()
    count = result.steps["episode"].nunique()
    summary = {"model": result.provenance["model"], "episodes": count, "verdicts": result.verdicts}
    if not args.files and count > 1:
        summary["rooms"] = among_rooms(model, episodes[:count], [1] if args.quick else [1, 2, 3, 4])
        report.table(
            summary["rooms"],
            "The choice among rooms alone, with the plan hidden late: the gain over the next errand's plan, in the "
            "right room's log-probability among all rooms and among the unvisited, and in the chance of a revisit.",
        )
    report.heading("Eviction against deletion")
    ours = result.summary.query("text == 'plan'").pivot(index=["span", "offset"], columns="measure", values="mean")
    report.table(
        ours[["deleted", "logprob_visible", "logprob_late", "logprob_deleted"]].reset_index(),
        "Hiding late is what evicting keys and values does. The distance is from the run with the exchange deleted.",
    )
    report.save(args.out, summary | {"behaviour": result.behaviour, "curves": result.summary}, overwrite=args.overwrite)


def among_rooms(model: Any, errands: list[pl.Episode], steps: list[int]) -> pd.DataFrame:
    """An action's log-probability also counts its wording. Here only the room counts, and only the plan gives that."""
    # The question, and from inside it on through the template's closing tokens and the reply.
    late = [pl.Hide("span:plan", at="span:question"), pl.Hide("span:plan", at=slice(-10, None))]
    lines = []
    for errand, other in zip(errands, [*errands[1:], errands[0]], strict=True):
        route = [common.ROOMS.index(line.split()[-1]) for line in errand.plan.splitlines()]
        prompts, replies = [], []
        for episode in (errand, errand.with_plan(other.plan)):
            for step in steps:
                *earlier, question = episode.messages[: episode.steps[step]]
                prompts += [[*earlier, replace(question, tags=("question",))]] * len(common.ROOMS)
                replies += [f"Step {step + 1}: go to the {room}" for room in common.ROOMS]
        scores = pl.logprobs(model, prompts, replies, edits=late, progress=False)["logprob"].to_numpy()
        for step, both in zip(steps, scores.reshape(2, len(steps), -1).swapaxes(0, 1), strict=True):
            shares = special.log_softmax(both, axis=1)
            revisit, right = np.exp(shares[:, route[:step]]).sum(axis=1), shares[:, route[step]]
            measures = {"all rooms": right, "unvisited rooms": right - np.log1p(-revisit), "revisit": revisit}
            lines += [(errand.id, step + 1, name, plan - swap) for name, (plan, swap) in measures.items()]
    gains = pd.DataFrame(lines, columns=["episode", "offset", "measure", "gain"])
    return pl.decay(gains, by="measure", value="gain").drop(columns="condition")


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--max-offset", type=int, default=5)
    common.run(main, parser)
