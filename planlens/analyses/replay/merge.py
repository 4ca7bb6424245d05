"""Joining the shards of a replay."""

import os
from collections.abc import Iterable
from pathlib import Path

from planlens.analyses.replay.run import REPLAY, REPLIES, Run, load_run
from planlens.conditions.donors import SPREAD
from planlens.errors import PlanlensError
from planlens.files import PathLike
from planlens.storage.folder import Folder
from planlens.storage.provenance import differences


class Unmergeable(PlanlensError):
    """The folders are not the finished shards of one run."""


def merge_runs(shards: Iterable[PathLike], out: PathLike, *, overwrite: bool = False) -> Run:
    """Join the folders of every shard of one replay into the run that it would have been, saved in `out`."""
    paths = [shards] if isinstance(shards, str | os.PathLike) else list(shards)
    if not paths or Path(out).expanduser().resolve() in {Path(path).expanduser().resolve() for path in paths}:
        raise PlanlensError("give the folder of each shard, and a different folder to write to")
    Folder(out, REPLAY, overwrite).check()
    runs = [load_run(path) for path in paths]
    first = runs[0]._manifest
    seen: dict[int, object] = {}
    for path, run in zip(paths, runs, strict=True):
        manifest = run._manifest
        number, count = manifest["shard"]
        changed = differences(first["provenance"], manifest["provenance"])
        if changed == ["donors"]:
            earlier = paths[0] if manifest["provenance"].get("donors") == SPREAD else path
            raise Unmergeable(
                f"{path} and {paths[0]} chose swap's donors by different rules, since an earlier release started "
                f"{earlier}: run that shard again with --overwrite or overwrite=True, then merge"
            )
        if manifest["selection"] != first["selection"]:
            changed.append("input")
        if count != first["shard"][1]:
            changed.append("number of shards")
        if changed:
            raise Unmergeable(f"{path} and {paths[0]} are of different runs (other {', '.join(changed)}): rerun one")
        if len(run._parts) < len(manifest["episodes"]):
            raise Unmergeable(f"{path} is unfinished: run its replay again, then merge")
        if run._may_be_outdated and any(REPLIES.items() <= other._manifest.items() for other in runs):
            raise Unmergeable(f"{path} is from an earlier release than another shard: run its replay again, then merge")
        if number in seen:
            raise Unmergeable(f"{path} and {seen[number]} are the same shard: give each once")
        seen[number] = path
    if missing := [f"{number or f'0 (or {count})'}" for number in range(count) if number not in seen]:
        raise Unmergeable(f"of {count} shards, these are missing: {', '.join(missing)}. Give their folders too")

    episodes = [entry for run in runs for entry in run._manifest["episodes"]]
    # Every shard lists the records that could not be read, with an index of -1.
    skipped = [line for run in runs for line in run._manifest["skipped"] if line["index"] >= 0 or run is runs[0]]
    if not episodes:
        raise PlanlensError(f"no shard could replay an episode. The first was left out as: {skipped[0]['reason']}")
    manifest = {
        **first,
        "shard": [0, 1],
        "episodes": sorted(episodes, key=lambda entry: entry["index"]),
        "skipped": sorted(skipped, key=lambda line: line["index"]),
    }
    Run(manifest, {key: part for run in runs for key, part in run._parts.items()}).save(out, overwrite=overwrite)
    return load_run(out)
