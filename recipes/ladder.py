"""The same measurements on models of several sizes: decay, the probe's clock test, carry-over and offline stress.

python recipes/ladder.py my_logs.jsonl --out out/ladder                   # SmolLM2 at 135M, 360M and 1.7B
python recipes/ladder.py my_logs.jsonl --model A --also B C --out out/ladder

Every model reads the same episodes, one for each task, up to the fifth step after the plan.
--beside adds the saved replay of a model that is no rung, such as paper.py's replay of a model's own games.
"""

import argparse
from pathlib import Path
from typing import Any

import common
import pandas as pd

import planlens as pl

LARGEST_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CONDITIONS = ["strip", "filler", "shuffle", "random", "swap"]
POLICIES = ["none", "naive", "plan_protected", "plan_evicted"]
LAST_OFFSET = 5
APART = ", other episodes"  # after the name of a model that is no rung


def main(args: argparse.Namespace) -> None:
    default_ladder = args.model == common.SMALL_MODEL and not (args.quick or args.remote)
    larger = [common.LARGER_MODEL, LARGEST_MODEL] if default_ladder else []
    names = [args.model, *(larger if args.also is None else args.also)]
    episodes = chosen_episodes(args)
    apart = [replayed_apart(folder) for folder in args.beside]

    rungs = [measure(args, name, episodes) for name in names]
    tables = {}
    for table in rungs[0]:
        lines = [rung[table].assign(model=Path(name).name) for name, rung in zip(names, rungs, strict=True)]
        lines += [other[table] for other in apart if table in other]
        tables[table] = pd.concat(lines).set_index("model").reset_index()
    page(tables).save(args.out, tables, overwrite=args.overwrite)
    print(tables["decay"].query("offset == 1").to_string(index=False))


def chosen_episodes(args: argparse.Namespace) -> list[pl.Episode]:
    """Episodes in the guard form, each cut after its fifth step past the plan."""
    episodes = common.one_for_each_task(args) if args.files else common.episodes([])
    steps = args.guard_after + LAST_OFFSET
    long_enough = [episode for episode in episodes if len(episode.steps) >= steps]
    if len(long_enough) < 6:
        raise pl.PlanlensError(
            f"the ladder needs 6 tasks with a plan and at least {steps} steps, and there are {len(long_enough)}"
        )
    return [episode.with_messages(episode.messages[: episode.steps[steps - 1] + 1]) for episode in long_enough]


def measure(args: argparse.Namespace, name: str, episodes: list[pl.Episode]) -> dict[str, pd.DataFrame]:
    """One model's tables. Each analysis resumes from a folder of its own."""
    model = common.load(args, name)
    folder = common.folder_name(name)
    count = args.limit or (6 if args.quick else 20)
    fewer = min(count, 3 if args.quick else args.costly_limit)
    place = {"plan": args.plan, "guard_after": None if args.in_turn else args.guard_after}

    run = common.replay(args, episodes, args.out / folder / "replay", 0, model, conditions=CONDITIONS, limit=count)
    probe = pl.evaluate_probe(*common.plan_signal(run), alpha=common.PENALTIES)
    carried = pl.carry_over(
        model,
        episodes,
        layers=args.layers,
        max_offset=3,
        limit=fewer,
        **place,
        **common.folder(args, f"{folder}/carry-over"),
    )
    stressed = pl.stress(model, episodes[:fewer], policies=POLICIES, **place, **common.folder(args, f"{folder}/stress"))
    return distances(run) | {
        "probe": probe.scores.query("predictor in ['probe', 'step_only'] and metric in ['auroc', 'r2_within_step']"),
        "carry_over": carried.behaviour,
        "stress": stressed.summary[["policy", "delta_logprob", "low", "high", "withheld"]],
    }


def distances(run: pl.Run) -> dict[str, pd.DataFrame]:
    signal = pd.concat([run.signal, run.compare("filler", "strip")])
    return {
        "decay": pl.decay(signal).query("offset >= 1"),
        "decay_factor": pl.decay_factor(signal),
        "swap_over_strip": common.swap_over_strip(run),
    }


def replayed_apart(folder: str) -> dict[str, pd.DataFrame]:
    run = pl.load_run(folder)
    if missing := {"strip", "filler", "swap"} - {*run.conditions}:
        raise pl.PlanlensError(f"the run in {folder} lacks {', '.join(sorted(missing))}: replay with those conditions")
    name = Path(run.provenance["model"]).name + APART
    return {table: rows.assign(model=name) for table, rows in distances(run).items()}


def page(tables: dict[str, pd.DataFrame]) -> pl.Report:
    report = pl.Report("A ladder of models")
    at_one = tables["decay"].query("offset == 1")
    count = at_one.loc[~at_one["model"].str.endswith(APART), "episodes"].max()
    report.text(
        f"Each rung read the same {count} episodes. The condition strip removes the plan's whole exchange. "
        "The condition swap puts another task's plan in its place, so only swap isolates the plan's content."
    )
    left, right = common.panels(2, width=5)
    for number, condition in enumerate(["strip", "filler vs strip", "filler", "swap"]):
        draw(left, at_one[at_one["condition"] == condition], condition, f"C{number}")
    left.set(yscale="log", ylabel="Distance, one step after the plan")
    left.legend(frameon=False, fontsize="small")
    draw(right, tables["swap_over_strip"], "swap / strip", "C3")
    right.set(ylabel="swap's distance / strip's distance", ylim=(0, None))
    report.figure("ladder", left, "Distances are 1 − cosine, averaged over layers. Bars are 95% intervals over tasks.")
    report.table(at_one, "The distance one step after the plan.")
    report.table(tables["decay_factor"], "The distance one step after the plan, over the distance two steps after.")
    report.table(tables["decay"], "The distance at every step", folded=True)
    report.heading("Is the probe more than a clock?")
    report.table(tables["probe"], "The probe beats the step number if the interval of r2_within_step is above zero.")
    report.heading("Carry-over")
    report.table(tables["carry_over"], "follows is what the action gains from a hidden plan over a swapped one (nats).")
    report.heading("Offline stress test")
    report.table(tables["stress"], "The change in the recorded turn's log-probability (nats), keeping 4 messages.")
    return report


def draw(ax: Any, rows: pd.DataFrame, label: str, color: str) -> None:
    """A line joins the rungs, and a hollow diamond stands for a model that is none."""
    styles = {False: {"fmt": "o-", "label": label}, True: {"fmt": "D", "markerfacecolor": "white"}}
    for is_apart, some in rows.groupby(rows["model"].str.endswith(APART)):
        errors = [some["mean"] - some["low"], some["high"] - some["mean"]]
        names = some["model"].str.replace("-Instruct", "").str.replace(", ", ",\n")
        ax.errorbar(names, some["mean"], errors, color=color, capsize=3, **styles[is_apart])
    ax.tick_params("x", labelsize="small")
    ax.margins(x=0.15)
    ax.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--also", nargs="*", metavar="MODEL", help="the larger models, in order of size")
    parser.add_argument("--beside", nargs="+", default=[], metavar="RUN", help="saved replays, to be drawn apart")
    parser.add_argument("--costly-limit", type=int, default=10, help="episodes for carry-over and the stress test")
    common.run(main, parser)
