"""`replay`: every step of every episode, with its plan and under each condition."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from planlens.analyses.replay.folder import Folder
from planlens.analyses.replay.part import Part
from planlens.analyses.replay.prepare import Prepared, Recipe, Work, prepare
from planlens.analyses.replay.run import Run, collect_notes, name_some, write_outputs
from planlens.conditions import DEFAULT_CONDITIONS, ORIGINAL, resolve_conditions
from planlens.episodes.io import read_episodes
from planlens.episodes.plans import PlanChoice, parse_choice
from planlens.errors import PlanlensError, warn
from planlens.files import locked, to_json
from planlens.layers import Layer
from planlens.models.base import Model
from planlens.models.engine.jobs import Readout
from planlens.models.load import load_model
from planlens.pairing import cosine_distance
from planlens.progress import token_bar
from planlens.prompts.steps import check_read
from planlens.prompts.tree import Tree


def default_noise_rows(noise_rows: int | None, out: Any) -> int:
    return (8 if out is not None else 0) if noise_rows is None else noise_rows


def replay(
    model: Any,
    episodes: Any,
    *,
    conditions: Any = DEFAULT_CONDITIONS,
    layers: Any = None,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    site: str = "resid",
    read: str = "last",
    behaviour: bool = False,
    keep_reasoning: bool = False,
    fit_window: bool = False,
    limit: int | None = None,
    shard: str | None = None,
    seed: int = 0,
    noise_rows: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Measure how far each condition moves the model's state, at each step and layer.

    Args:
        model: What `load_model` gives or takes.
        episodes: What `read_episodes` gives or takes.
        conditions: Names (`strip`, `filler`, `shuffle`, `swap`, `random`), functions from an episode to
            an episode, or a dictionary that names them.
        layers, site, read, keep_reasoning: As in `capture`.
        plan: Which text is the plan, as in `mark_plan`.
        guard_after: Move each plan into a guard exchange after this many steps, as the paper has it.
        behaviour: Also score the recorded actions, for `run.behaviour`.
        fit_window: Keep the steps that fit the model's window, where the episode would be left out.
        limit: Run only the first episodes. Donors for `swap` still come from all of them.
        shard: `"I/N"` runs every Nth episode, for `merge_runs`. I may count from 0 or from 1.
        seed: Seeds the controls, together with each episode's id.
        noise_rows: How many states to compute again for the noise floor: 8 with `out`, else none.
        out: A folder for the states, tables and report. A run that was stopped resumes from it.
        overwrite: Replace whatever run `out` holds.
    """
    noise_rows = default_noise_rows(noise_rows, out)
    recipe = Recipe(
        resolve_conditions(conditions), plan, guard_after, read, behaviour, keep_reasoning, fit_window, seed
    )
    model = load_model(model, lazy=True)
    resolved, work = plan_work(model, episodes, recipe, site, layers, limit, shard, noise_rows, progress)
    settings = {
        "conditions": list(recipe.conditions),
        "layers": resolved,
        "site": site,
        "read": read,
        "behaviour": bool(behaviour),
        "keep_reasoning": bool(keep_reasoning),
        "guard_after": guard_after,
        "seed": seed,
    }
    manifest = _manifest(work, settings, shard)
    keys = {entry["key"] for entry in manifest["episodes"]}
    folder = Folder(out) if out is not None else None
    with locked(folder.path) if folder else contextlib.nullcontext():
        if folder and not overwrite:
            folder.check(manifest["provenance"], keys, settings_only=True)
        provenance = manifest["provenance"] = json.loads(to_json(model.provenance() | settings))
        parts: dict[str, Part] = {}
        if folder:
            if not overwrite:
                folder.check(provenance, keys)
            folder.start(manifest, overwrite)
            parts = folder.finished(manifest, repair=True)
        entries = {entry["id"]: entry for entry in manifest["episodes"]}
        todo = [prepared for prepared in work.prepared if entries[prepared.id]["key"] not in parts]
        for prepared, part in _compute(model, todo, site, resolved, folder.jobs if folder else None, progress):
            entry = entries[prepared.id]
            parts[entry["key"]] = part.save(folder.part_file(manifest, entry), provenance) if folder else part
        run = Run(manifest, parts)
        if folder:
            write_outputs(run, folder)
    return run


def plan_work(
    model: Model,
    episodes: Any,
    recipe: Recipe,
    site: str,
    layers: Any,
    limit: int | None,
    shard: str | None,
    noise_rows: int,
    progress: bool,
) -> tuple[list[Layer], Work]:
    """Check every argument and episode, and tell the user what is left out."""
    parse_choice(recipe.plan)
    check_read(recipe.read)
    for name, value, least in [
        ("limit", limit, 1),
        ("guard_after", recipe.guard_after, 0),
        ("noise_rows", noise_rows, 0),
    ]:
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise PlanlensError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if re.search("hook_(pattern|attn_scores)", site):
        raise PlanlensError("rows of attention differ in length between conditions: read them with capture")
    resolved = model.layers(site, layers)
    work = prepare(model, read_episodes(episodes), recipe, limit, _parse_shard(shard), noise_rows, progress)
    if not work.prepared and shard is None:
        reasons = [f"episode {line['episode']!r}: {line['reason']}" for line in work.skipped]
        more = f"\n(and {len(reasons) - 3} more)" if len(reasons) > 3 else ""
        raise PlanlensError("no episode can be replayed.\n" + "\n".join(reasons[:3]) + more)
    by_reason: dict[str, list[str]] = {}
    for line in work.skipped:
        if line["index"] >= 0:  # the reader has already warned of the others
            by_reason.setdefault(line["reason"], []).append(line["episode"])
    for reason, ids in by_reason.items():
        warn(f"left out {name_some(ids)}: {reason}")
    for note in collect_notes([vars(prepared) for prepared in work.prepared]):
        warn(note)
    return resolved, work


def in_running_order(prepared: list[Prepared]) -> tuple[list[Prepared], dict[str, Tree]]:
    """The episodes, those that begin alike side by side, and the noise floor's trees, which run first."""
    ordered = sorted(prepared, key=lambda p: p.tree.tokens.astype(">u4").tobytes())
    return ordered, {p.id: tree for p in ordered if (tree := p.noise_tree()) is not None}


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", "0/1" if shard is None else str(shard))
    if not match or int(match[1]) > int(match[2]):
        raise PlanlensError(f"cannot run shard {shard!r}: write I/N, with I from 0 to N − 1 or from 1 to N")
    return int(match[1]) % int(match[2]), int(match[2])


def _manifest(work: Work, settings: dict[str, Any], shard: str | None) -> dict[str, Any]:
    episodes = [
        {"id": p.id, "index": p.index, "key": p.key, "fields": p.fields, "notes": p.notes} for p in work.prepared
    ]
    manifest = {"provenance": settings, "shard": _parse_shard(shard), "selection": work.selection}
    # Through JSON, so that a run in memory is the same as one that was saved and opened.
    return json.loads(to_json(manifest | {"episodes": episodes, "skipped": work.skipped}))


def _compute(
    model: Model, todo: list[Prepared], site: str, layers: list[Layer], jobs: Path | None, progress: bool
) -> Iterator[tuple[Prepared, Part]]:
    todo, noise_trees = in_running_order(todo)
    trees = [*noise_trees.values(), *(prepared.tree for prepared in todo)]
    with token_bar(sum(map(len, trees)), "replay", progress) as bar:
        readouts = model.run(trees, site, layers, bar.update, jobs)
        again = {name: next(readouts).states for name in noise_trees}
        for prepared, readout in zip(todo, readouts, strict=True):
            yield prepared, _part(prepared, readout, again.get(prepared.id))


def _part(prepared: Prepared, readout: Readout, again: np.ndarray | None) -> Part:
    original = {row["step"]: row["prompt"] for row in prepared.rows if row["condition"] == ORIGINAL}
    states, rows, distances = readout.states, [], []
    for row in prepared.rows:
        distances.append(cosine_distance(states[[original[row["step"]]]], states[[row["prompt"]]]))
        logprobs = readout.logprobs[row["prompt"]]
        kl = 0.0 if row["pair"] is None else max(0.0, float(readout.divergences[row["pair"]].sum()))
        rows.append(row | {"action_tokens": len(logprobs), "logprob": float(logprobs.sum()), "kl": kl})
    noise, noise_step = np.empty((0, states.shape[1])), None
    if again is not None and prepared.noise_row is not None:
        noise, noise_step = (cosine_distance(states[[prepared.noise_row["prompt"]]], again), prepared.noise_row["step"])
    return Part(rows, noise_step, {"states": states, "distances": np.concatenate(distances), "noise": noise})
