"""Running an analysis an episode at a time, so that it resumes from its folder."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from planlens.conditions.donors import NEAREST, SPREAD
from planlens.errors import PlanlensError
from planlens.files import to_json
from planlens.hashing import digest
from planlens.progress import count_bar
from planlens.prompts.step import StepPrompt
from planlens.storage.arrays import table_from_json, table_to_json
from planlens.storage.folder import CURE, PAGE, Folder
from planlens.storage.parts import Part, Parts

# Episodes at once, where every request waits in a queue, or reads the weights from disk.
_AT_ONCE = {"ndif": 8, "streamed": 16}


def key_of(prompts: Sequence[StepPrompt], *more: object) -> str:
    """It changes with any token of an episode's prompts, and with any of its text or tags."""
    episodes = {id(prompt.episode): prompt.episode for prompt in prompts}.values()
    texts = [episode.to_dict() for episode in episodes if episode]
    return digest(texts, *(prompt.ids.tobytes() for prompt in prompts), *more)


def donor_rule(folder: Folder) -> str:
    """The rule for `swap`'s donors that the folder's run was started under. The first release recorded none."""
    manifest = folder.resumed()
    if manifest is None:
        return SPREAD
    provenance = manifest["provenance"]
    # `swap` may go by another name, as in conditions={"other": "swap"}, and then the episodes' fields show it.
    fields = {name for entry in manifest["episodes"] for name in entry.get("fields", ())}
    conditions = provenance.get("conditions", ())
    has_swap = any(name == "swap" or f"{name}_donor" in fields for name in conditions)
    return provenance.get("donors", NEAREST if has_swap else SPREAD)


def resumable(
    folder: Folder,
    provenance: Mapping[str, Any],
    keys: Mapping[str, str],
    compute: Callable[[list[str]], pd.DataFrame],
    progress: bool,
    at_once: int | None = None,
) -> pd.DataFrame:
    """The rows of every episode in `keys`, computed only for those that the folder lacks.

    `compute` takes some episodes' ids, and gives a table with an `episode` column. Its cells may be arrays.
    """
    entries = [{"id": episode, "key": key} for episode, key in keys.items()]
    parts = Parts(folder, {"provenance": json.loads(to_json(provenance)), "episodes": entries})
    at_once = at_once or _AT_ONCE.get(provenance.get("backend", ""), 1)
    with folder:
        if folder.path and (folder.path / PAGE).exists() and not folder.overwrite and not parts.has_earlier_work():
            raise PlanlensError(f"{folder.path} already holds a report of another run: {CURE}")
        parts.check()
        folder.start(parts.manifest)
        done = parts.load(repair=True)
        todo = [episode for episode, key in keys.items() if key not in done]
        with count_bar(len(todo), folder.kind.name, progress) as bar:
            for start in range(0, len(todo), at_once):
                table = compute(todo[start : start + at_once])
                for episode in todo[start : start + at_once]:
                    parts.add(keys[episode], _packed(table[table["episode"] == episode]))
                    bar.update()
    tables = [_unpacked(parts.done[key]) for key in keys.values()]
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def _packed(table: pd.DataFrame) -> Part:
    arrays = {name: np.stack(cells) for name, cells in table.items() if any(isinstance(c, np.ndarray) for c in cells)}
    return Part({"table": table_to_json(table.drop(columns=list(arrays))), "arrays": list(arrays)}, arrays)


def _unpacked(part: Part) -> pd.DataFrame:
    table = table_from_json(part.header["table"])
    return table.assign(**{name: list(part.array(name)) for name in part.header["arrays"]})
