"""The audit's estimate beside exact leave-one-out on real 20-step episodes: its time, and how it ranks the parts."""

import sys

import common
import pandas as pd

import planlens as pl


def main() -> None:
    model, episodes = pl.load_model(common.MODEL), common.twenty_step_episodes()[: int([*sys.argv, 2][1])]
    fast, _ = common.timed(lambda: pl.audit(model, episodes, check=0, progress=False))
    slow, exact = common.timed(lambda: pl.audit(model, episodes, check="all", progress=False))
    # The exact audit makes the estimate too, and about half of the rest is its control.
    common.show(
        [
            {
                "estimate": fast,
                "exact": slow - fast,
                "ratio": slow / fast - 1,
                "without the control": (slow / fast - 1) / 2,
            }
        ]
    )

    steps = exact.steps.assign(recency=exact.steps["part"], length=exact.steps["tokens"])
    steps["action"] = steps["delta_logprob"].abs()
    lines = []
    for target, estimate in [
        ("distance", "state_attention"),
        ("action", "action_attention"),
        ("need", "action_attention"),
    ]:
        names = {"estimate": estimate, "recency": "recency", "length": "length"}
        within = [
            rows[[target, *names.values()]].corr("spearman")[target]
            for _, rows in steps.groupby(["episode", "step"])
            if len(rows) >= 5
        ]
        lines.append(
            {"exact measure": target} | {name: pd.DataFrame(within)[column].mean() for name, column in names.items()}
        )
    common.show(lines)


if __name__ == "__main__":
    main()
