"""The command line that every recipe shares, and the replay that most of them start from."""

import argparse
import hashlib
import re
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

import planlens as pl

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PENALTIES = [1, 1e2, 1e4, 1e6]  # the ridge penalties among which a probe's folds choose
ROOMS = ["attic", "bathroom", "bedroom", "cellar", "garage", "garden", "hall", "kitchen", "library", "office"]


def parser(description: str | None, reads_logs: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for summary.json and report.html")
    parser.add_argument("--quick", action="store_true", help="a few episodes only")
    parser.add_argument("--model", default=SMALL_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--remote", action="store_true", help="run the model on NDIF")
    parser.add_argument("--dtype", help="the precision of a local model; float32 by default")
    parser.add_argument("--compute", help="float32: compute in it, on weights kept in a narrower --dtype")
    parser.add_argument("--memory", help="such as 2GB: the most that the weights may hold on the device")
    parser.add_argument("--device-map", help="such as auto, for several GPUs")
    parser.add_argument("--layers", help="the layers to read, such as 5,15 or all or paper")
    parser.add_argument("--limit", type=int, help="use only the first episodes")
    parser.add_argument("--overwrite", action="store_true", help="replace the runs that the folder holds")
    if not reads_logs:
        return parser
    parser.add_argument("files", nargs="*", help="your transcripts; with none, the generated example episodes")
    parser.add_argument("--plan", help="tag:NAME, step:N, regex:PATTERN or first-thought")
    parser.add_argument("--guard-after", type=int, default=2, help="steps before the guard (default 2)")
    parser.add_argument("--in-turn", action="store_true", help="leave each plan where it is, with no guard")
    parser.add_argument("--fit-window", action="store_true", help="keep the steps that fit the model's window")
    return parser


def episodes(files: list[str], domain: str = "household") -> list[pl.Episode]:
    return pl.read_episodes(files) if files else pl.example_episodes(40, domain, guard=False)


def errands(count: int) -> list[pl.Episode]:
    """Errands played rightly, so that each recorded action is the right answer."""
    return pl.record(pl.Agent(mode="expert"), pl.errand_tasks(count), progress=False)


def one_for_each_task(args: argparse.Namespace) -> list[pl.Episode]:
    """One episode of each of the user's tasks, so that no task can be on two sides of a split.

    They are ordered by a digest of the task, so the order of the logs does not change a split.
    """
    episodes = [episode for episode in pl.read_episodes(args.files) if episode.plan or args.plan]
    by_task = {episode.task: episode for episode in sorted(episodes, key=lambda episode: episode.id)}
    return sorted(by_task.values(), key=lambda episode: hashlib.sha256(str(episode.task).encode()).digest())


def halves(args: argparse.Namespace) -> tuple[list[pl.Episode], list[pl.Episode]]:
    """Episodes to choose on and episodes to test on: the user's, or errands."""
    count = args.limit or (12 if args.quick else 40)
    episodes = one_for_each_task(args)[:count] if args.files else errands(count)
    if len(episodes) < 6:
        raise pl.PlanlensError(f"this needs episodes of at least 6 tasks with a plan, and there are {len(episodes)}")
    return episodes[::2], episodes[1::2]


def plan_place(args: argparse.Namespace) -> dict[str, Any]:
    """Where the plan is and where its guard goes. Errands have theirs."""
    guard_after = 2 if args.guard_after is None else args.guard_after
    return {"plan": args.plan, "guard_after": guard_after if args.files and not args.in_turn else None}


def peak_layer(run: pl.Run, condition: str | None = None) -> int:
    """The block with the largest distance one step after the plan."""
    signal = run.signal if condition is None else run.signal[run.signal["condition"] == condition]
    profile = pl.layer_sweep(signal[signal["layer"].map(lambda layer: not isinstance(layer, str))], offset=1)
    return int(profile.loc[profile["mean"].idxmax(), "layer"])


def load(args: argparse.Namespace, name: str = "", **changes: Any) -> Any:
    options = {option: getattr(args, option) for option in ("remote", "dtype", "compute", "memory", "device_map")}
    return pl.load_model(name or args.model, lazy=True, **options | changes)


def add_game_options(parser: argparse.ArgumentParser, games: list[str]) -> None:
    """The options of a recipe in which the model plays one of `games`, by default the first."""
    parser.add_argument("--env", choices=games, default=games[0], help=f"the tasks (default {games[0]})")
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2], help="of TextCraft's goals (default 1 2)")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first tasks, such as those of a pilot")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="the chat template's switch")
    parser.add_argument("--max-steps", type=int, help="the step limit")
    parser.add_argument("--max-new-tokens", type=int, help="the longest reply (default 96)")
    parser.add_argument("--plan-tokens", type=int, help="the longest plan (default 192)")
    parser.add_argument("--batch-size", type=int, default=24, help="episodes under way at once; less saves memory")


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    """The type of an option that lists some of `known`, with commas."""

    def names(text: str) -> list[str]:
        given = [name.strip() for name in text.split(",")]
        if unknown := [name for name in given if name not in known]:
            raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}: choose among {', '.join(known)}")
        return given

    return names


def task_mean(rows: pd.DataFrame, value: str) -> pd.DataFrame:
    """One line: the `mean` of a column over episodes, with its interval over tasks."""
    return pl.decay(rows.dropna(subset=value).assign(condition=value, offset=1), value=value)


def replay(args: argparse.Namespace, episodes: Any, out: Path, quick: int, model: Any = "", **options: Any) -> pl.Run:
    """A replay with the command line's options. `quick` is the number of episodes under --quick."""
    usual = {
        "layers": args.layers,
        "plan": args.plan,
        "guard_after": None if args.in_turn else args.guard_after,
        "fit_window": args.fit_window,
        "overwrite": args.overwrite,
        "limit": args.limit or (quick if args.quick else None),
    }
    return pl.replay(model if hasattr(model, "run") else load(args, model), episodes, out=out, **usual | options)


def folder(args: argparse.Namespace, name: str) -> dict[str, Any]:
    """The arguments with which an analysis keeps its work in a folder of its own, and resumes from it."""
    return {"out": args.out / name, "overwrite": args.overwrite}


def folder_name(model: str) -> str:
    """A model's name, made fit for a folder."""
    return re.sub(r"\W+", "-", model).strip("-")


def saved(args: argparse.Namespace, files: list[str]) -> pl.Run | None:
    """The run, where `files` names the folder of one. Its states are then reused, and no model is loaded."""
    if len(files) != 1 or not Path(files[0]).is_dir():
        return None
    for name in ("layers", "limit", "plan", "guard_after", "in_turn"):
        if getattr(args, name) != parser(None).get_default(name):
            raise pl.PlanlensError(
                f"{files[0]} is a saved run, which is used whole: leave out --{name.replace('_', '-')}"
            )
    return pl.load_run(files[0])


def second_model(args: argparse.Namespace) -> list[str]:
    """The default model's larger sibling, unless the user named a model or wants it quick."""
    return [LARGER_MODEL] if args.model == SMALL_MODEL and not (args.quick or args.remote) else []


def plan_signal(run: pl.Run, condition: str = "strip") -> tuple[pl.Activations, pd.DataFrame]:
    """What the paper's probe reads and predicts: the unchanged run's states, and the signal."""
    signal = run.compare("original", condition)
    states = run.activations()
    measured = states.rows.set_index(["episode", "step"]).index.isin(signal.set_index(["episode", "step"]).index)
    return states.select(measured), signal


def swap_over_strip(run: pl.Run) -> pd.DataFrame:
    """The distance under swap at +1, as a multiple of the same episode's distance under strip."""
    at_one = run.signal.query("offset == 1")
    distances = at_one.pivot_table(index=["episode", "task_id", "offset"], columns="condition", values="distance")
    ratios = (distances["swap"] / distances["strip"]).dropna().rename("ratio").reset_index()
    return pl.decay(ratios.assign(condition="swap / strip"), value="ratio")


def tau(text: str) -> float | str:
    return text if re.fullmatch(r"median|best_f1|quantile:0?\.\d+", text) else float(text)


def describe(report: pl.Report, run: pl.Run, name: str = "Data") -> None:
    sources = "; ".join(run.episodes["plan_source"].unique())
    report.text(
        f"{name}: {len(run.episodes)} episodes of {run.episodes['task_id'].nunique()} tasks ({len(run.skipped)} left "
        f"out), read by {run.provenance['model']} at {len(run.layers)} layers ({run.provenance['site']}, "
        f"{run.provenance['read']}). The plan: {sources}."
    )
    if "source" in run.episodes:
        report.note(*(f"source of the episodes: {source}." for source in run.episodes["source"].dropna().unique()))
    report.note(*run.notes)


def panels(count: int, width: float = 4.4) -> Any:
    return plt.subplots(1, count, figsize=(width * count, 3.6), layout="constrained", squeeze=False)[1][0]


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    args = parser.parse_args()
    warnings.formatwarning = lambda message, *where, **more: f"note: {message}\n"
    try:
        pl.Report.check(args.out, overwrite=args.overwrite)
        main(args)
    except pl.PlanlensError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    if not getattr(args, "dry_run", False):
        print(f"Report: {args.out / 'report.html'}")
