"""`planlens replay` and `planlens merge`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock
from typer import Argument, Option

import planlens as pl
from planlens.cli.launch import Launch
from planlens.cli.shared import (
    CutMiddle,
    DryRun,
    Files,
    Format,
    GuardAfter,
    KeepReasoning,
    Out,
    Overwrite,
    Plan,
    Steps,
    Text,
    all_episodes,
    model_options,
    with_groups,
)
from planlens.episodes.plans import parse_choice


@with_groups(model=model_options)
def replay(
    model: dict[str, Any],
    files: Files = None,
    out: Out = Path("planlens-run"),
    conditions: Annotated[
        str,
        Option(
            help="The changes to make to the plan. strip removes it, filler puts neutral text in its place, shuffle "
            "reorders its tokens, and swap puts in another task's plan. "
            "There are also random, strict_strip, no_reasoning, redact and no_restatement."
        ),
    ] = "strip,filler,shuffle,swap",
    layers: Annotated[
        str, Option(help="The layers to read, such as 5,15, or all, paper, embed or final_norm.")
    ] = "all",
    limit: Annotated[int | None, Option(min=1, help="Run only the first episodes.")] = None,
    format: Format = None,
    plan: Plan = None,
    guard_after: GuardAfter = None,
    site: Annotated[
        str, Option(help="What to read in a layer: resid, attn_out, mlp_out, heads, or a hook name.")
    ] = "resid",
    read: Annotated[
        str, Option(help="Which tokens to read: last (the prompt's last token), reply, or span:TAG.")
    ] = "last",
    behaviour: Annotated[
        bool, Option("--behaviour", help="Also measure how the recorded action's log-probability changes.")
    ] = False,
    keep_reasoning: KeepReasoning = False,
    steps: Steps = None,
    fit_window: Annotated[
        bool, Option("--fit-window", help="If an episode is too long for the model, keep its first steps.")
    ] = False,
    cut_middle: CutMiddle = False,
    seed: Annotated[int, Option(help="The seed of the conditions' random choices.")] = 0,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    shard: Annotated[
        Text,
        Option(
            metavar="I/N", help="Run share I of N, such as 0/4, for planlens merge. Set by torchrun and SLURM arrays."
        ),
    ] = None,
) -> None:
    """Measure how much the model depends on its plan, step by step.

    The model reads each step with and without the plan. The distance between the two hidden states is 1 - cosine.
    """
    from planlens.conditions import resolve_conditions

    resolve_conditions(conditions)  # what needs no model is checked before the slow imports
    parse_choice(plan)
    launch = None if shard else Launch.of_this_process()
    if launch:
        shard = launch.shard
        model = _on_own_gpu(model, launch)
        print(
            f"Under {launch.launcher}, this is shard {shard}. To run every episode, give --shard 0/1.", file=sys.stderr
        )
    episodes = all_episodes(files, format)
    loaded = pl.load_model(**model, lazy=True)
    options: dict[str, Any] = {"conditions": conditions, "layers": None if layers == "all" else layers, "site": site}
    options |= {"plan": plan, "guard_after": guard_after, "keep_reasoning": keep_reasoning}
    options |= {"steps": steps, "fit_window": fit_window, "cut_middle": cut_middle}
    options |= {"read": read, "behaviour": behaviour, "limit": limit, "shard": shard, "seed": seed}
    options["out"] = launch.folders(out)[launch.number] if launch else out
    if dry_run:
        print(pl.dry_run(loaded, episodes, **options))
        return
    run = pl.replay(loaded, episodes, overwrite=overwrite, **options)
    if launch:
        _merge_if_last(launch, out, overwrite)
    else:
        print_run(run, out)


def _on_own_gpu(model: dict[str, Any], launch: Launch) -> dict[str, Any]:
    import torch

    is_placed = any(option in model for option in ("device", "device_map", "remote"))
    if is_placed or launch.local_rank is None or not torch.cuda.is_available():
        return model
    return model | {"device": f"cuda:{launch.local_rank % torch.cuda.device_count()}"}


def _merge_if_last(launch: Launch, out: Path, overwrite: bool) -> None:
    """A shard writes its page last, so whichever finds every page is the last to finish."""
    from planlens.analyses.replay.merge import Unmergeable
    from planlens.storage.folder import PAGE

    folders = launch.folders(out)
    with FileLock(out / ".merging"):
        if not all((folder / PAGE).exists() for folder in folders):
            print(f"Shard {launch.shard} is done. The last to finish merges them all into {out}.")
            return
        try:
            print_run(pl.merge_runs(folders, out, overwrite=overwrite), out)
        except Unmergeable as error:  # a shard that is still queued may hold an earlier run
            print(f"Shard {launch.shard} is done, and the shards cannot be merged yet: {error}.")


def merge(
    shards: Annotated[list[Path], Argument(metavar="SHARD...", help="The folder of each shard.")],
    out: Annotated[Path, Option(help="The folder to write the whole run to.")],
    overwrite: Overwrite = False,
) -> None:
    """Join the shards of a replay that ran in several processes."""
    print_run(pl.merge_runs(shards, out, overwrite=overwrite), out)


def print_run(run: "pl.Run", out: Path) -> None:
    from planlens.analyses.replay.noise import too_near
    from planlens.layers import describe_layers
    from planlens.report.numbers import counted

    print(f"{run.provenance['model']}: {counted(len(run.episodes), 'episode')}, {len(run.skipped)} left out.")
    if run.signal.empty:
        return
    for source, count in run.episodes["plan_source"].value_counts().items():
        print(f"The plan, in {counted(count, 'episode')}: {source}.")
    every_offset = pl.decay(run)
    curve = every_offset.query("offset in [1, 2, 3, 5]")
    if len(curve):
        table = curve.pivot_table("mean", "condition", "offset", sort=False).rename(columns="+{}".format)
        print(f"Mean distance over {describe_layers(run.layers)}, by steps from the plan:")
        print(table.rename_axis(index=None, columns=None).to_string(float_format="{:.3g}".format))
    if len(run.noise_floor) and (near := too_near(every_offset, run.noise_floor)):
        print(f"Too near the noise floor of {run.provenance['precision']} to be read: {near}.")
    print(f"Report: {out / 'report.html'}")
