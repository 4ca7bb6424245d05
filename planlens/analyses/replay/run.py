"""The result of a replay."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planlens.analyses.replay.decay import decay
from planlens.analyses.replay.noise import is_understated
from planlens.conditions import ORIGINAL
from planlens.errors import PlanlensError, warn
from planlens.files import PathLike
from planlens.layers import Layer, Layers, describe_layers, pick_layers
from planlens.pairing import all_distances, by_layer
from planlens.prompts.table import collect_notes
from planlens.report.result import Result
from planlens.storage.activations import Activations
from planlens.storage.folder import Folder, Kind, figures
from planlens.storage.parts import Part, Parts

if TYPE_CHECKING:
    from planlens.report.page import Report

_TABLES = ("signal.csv", "episodes.csv", "decay.csv", "behaviour.csv")
REPLAY = Kind("run", "Plan decay report", (*_TABLES, *figures("decay", "layers", "heatmap", "behaviour")))
REPLIES = {"replies": "template"}  # in a manifest. The first release lacks it: see prompts/first_release.py
_SIGNAL = ["episode", "step", "offset", "condition", "layer", "distance", "token_difference", "task_id"]
_SIGNAL += ["euclidean", "relative"]  # last, so that the first release's columns keep their places
_BEHAVIOUR = ["episode", "step", "offset", "condition", "action_tokens", "logprob", "delta_logprob", "kl", "task_id"]


class Run(Result):
    """What `replay` measured. It needs no model, and a saved run reads its states only when asked."""

    _kind = REPLAY

    def __init__(self, manifest: Mapping[str, Any], parts: Mapping[str, Part]) -> None:
        self._manifest = manifest
        self._parts = parts
        self.provenance: dict[str, Any] = manifest["provenance"]
        self.layers: list[Layer] = self.provenance["layers"]

    def __repr__(self) -> str:
        return (
            f"Run({self.provenance['model']!r}, {len(self._parts)} episodes, {len(self.skipped)} left out, "
            f"conditions {', '.join(self.conditions)}, {describe_layers(self.layers)})"
        )

    @cached_property
    def conditions(self) -> list[str]:
        """The conditions that gave a distance."""
        measured = {row["condition"] for part in self._parts.values() for row in part.header["rows"]}
        return [name for name in self.provenance["conditions"] if name in measured]

    @cached_property
    def signal(self) -> pd.DataFrame:
        """The distance from the unchanged episode, for each episode, step, condition and layer.

        `distance` is 1 − cosine, `euclidean` is the norm of the difference, and `relative` is that over the original's
        norm. Before the plan they are zero by construction. A later step whose prompt a condition leaves as it
        was has no line. `token_difference` is the condition's prompt length less the original's.
        """
        tables = []
        for entry, part in self._each():
            original = {row["step"]: row for row in part.header["rows"] if row["condition"] == ORIGINAL}
            kept = [i for i, row in enumerate(part.header["rows"]) if row["condition"] != ORIGINAL]
            pairs = [(original[part.header["rows"][i]["step"]], part.header["rows"][i]) for i in kept]
            if part.header.get("has_euclidean"):
                measures = {name: part.array(name)[kept] for name in ("euclidean", "relative")}
            else:  # the first release stored only the cosine's distance
                measures = _from_states(part, pairs)
            measures["distance"] = part.array("distances")[kept]
            tables.append(self._distances(entry, pairs, measures))
        return _stacked(tables, _SIGNAL + self._cut_columns)

    def compare(self, a: str, b: str) -> pd.DataFrame:
        """A table like `signal` for any two conditions, such as `compare("filler", "strip")`.

        `relative` is over the norm of the state under `a`.
        """
        self._require(a, b)
        tables = []
        for entry, part in self._each():
            first = {row["step"]: row for row in part.header["rows"] if row["condition"] == a}
            pairs = [(first[r["step"]], r) for r in part.header["rows"] if r["condition"] == b and r["step"] in first]
            pairs = [(x, y) for x, y in pairs if x["prompt"] != y["prompt"] or x["offset"] < 1]
            if any(x["offset"] >= 1 for x, _ in pairs):
                tables.append(self._distances(entry, pairs, _from_states(part, pairs)))
        if not tables:
            raise PlanlensError(f"{a} and {b} differ in no token of any step that both have: compare others")
        return _stacked(tables, _SIGNAL + self._cut_columns).assign(condition=f"{a} vs {b}")

    def activations(self, condition: str = ORIGINAL, layers: Layers = None) -> Activations:
        """The states under one condition: a row for each step, labelled with its episode's fields."""
        self._require(condition)
        picked = pick_layers(layers, self.layers)
        columns = [self.layers.index(layer) for layer in picked]
        values, labels = [], []
        for entry, part in self._each():
            if rows := [row for row in part.header["rows"] if row["condition"] == condition]:
                values.append(part.array("states")[np.ix_([row["prompt"] for row in rows], columns)])
                own = ("step", "offset", "condition", "tokens", "text", *self._cut_columns)
                labels += [{"episode": entry["id"]} | {k: row[k] for k in own} | entry["fields"] for row in rows]
        return Activations(np.concatenate(values), labels, picked, self.provenance["site"], self.provenance)

    @cached_property
    def behaviour(self) -> pd.DataFrame:
        """How each condition changes the recorded action, in nats summed over its tokens.

        `logprob` is the action's under the condition, `delta_logprob` that less the original's, and
        `kl` is KL(original ‖ condition).
        """
        if not self.provenance["behaviour"]:
            raise PlanlensError("this run did not score the actions: replay with behaviour=True or --behaviour")
        lines = []
        for entry, part in self._each():
            original = {row["step"]: row["logprob"] for row in part.header["rows"] if row["condition"] == ORIGINAL}
            lines += [
                row | _labels(entry) | {"delta_logprob": row["logprob"] - original[row["step"]]}
                for row in part.header["rows"]
                if row["condition"] != ORIGINAL and row["action_tokens"]
            ]
        return pd.DataFrame(lines, columns=_BEHAVIOUR + self._cut_columns)

    @cached_property
    def noise_floor(self) -> pd.DataFrame:
        """The distance between some states and themselves, computed again with other roundings."""
        tables = [
            by_layer(
                pd.DataFrame([{"episode": entry["id"], "step": part.header["noise_step"]}]),
                self.layers,
                {"distance": part.array("noise")},
            )
            for entry, part in self._each()
            if part.header["noise_step"] is not None
        ]
        return _stacked(tables, ["episode", "step", "layer", "distance"])

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A line for each episode: its fields, the plan that was taken, and what conditions recorded."""
        return pd.DataFrame([{"episode": entry["id"]} | entry["fields"] for entry, _ in self._each()])

    @property
    def skipped(self) -> pd.DataFrame:
        """The episodes that were left out, each with the reason."""
        unfinished = [
            {"episode": entry["id"], "reason": "not computed yet: run the same replay again to finish"}
            for entry in self._manifest["episodes"]
            if entry["key"] not in self._parts
        ]
        return pd.DataFrame([*self._manifest["skipped"], *unfinished], columns=["episode", "reason"])

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        """What a reader of these numbers should know, such as a condition that could not be made."""
        notes = collect_notes(self._manifest["episodes"])
        if (shards := self._manifest["shard"][1]) > 1:
            notes.insert(0, f"this is one of {shards} shards: merge them")
        if self._may_be_outdated:
            notes.append(
                "an earlier release made this run, and did not take tool calls and reasoning from the chat template: "
                "run the same replay again, which computes only the episodes that this changes"
            )
        if any(is_understated(self.provenance, part.header) for part in self._parts.values()):
            notes.append(
                f"an earlier release measured this noise floor, which in {self.provenance['precision']} may be far "
                "below the real error: replay a few episodes into another folder, and use their floor"
            )
        return notes

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that `save` writes, by name."""
        if self.signal.empty:  # a shard may be left with no episode
            return {"signal": self.signal}
        tables = {"signal": self.signal, "episodes": self.episodes, "decay": decay(self)}
        return tables | ({"behaviour": self.behaviour} if self.provenance["behaviour"] else {})

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """Write the states, the tables and the report to a folder that `load_run` opens."""
        with Folder(out, REPLAY, overwrite).check() as folder:
            parts = Parts(folder, self._manifest)
            parts.check()
            in_place = [parts.file(key) for key, part in self._parts.items() if part.source == parts.file(key)]
            folder.start(self._manifest, keep=in_place)
            for key, part in self._parts.items():
                if part.source not in in_place:
                    parts.add(key, part)
            self._write(folder)

    @property
    def _cut_columns(self) -> list[str]:
        return ["steps_cut"] if self.provenance.get("cut_middle") else []

    @property
    def _may_be_outdated(self) -> bool:
        has_replies = self.provenance["behaviour"] or self.provenance["read"].startswith("reply")
        as_text = any("given as text" in note for entry in self._manifest["episodes"] for note in entry["notes"])
        return (
            bool(has_replies or as_text or ".thinking" in self.provenance["template"])
            and not REPLIES.items() <= self._manifest.items()
        )

    def _fill(self, report: "Report") -> None:
        from planlens.analyses.replay.page import fill_decay_report

        if len(self.signal):
            fill_decay_report(report, self)

    def _each(self) -> Iterator[tuple[dict[str, Any], Part]]:
        return ((e, self._parts[e["key"]]) for e in self._manifest["episodes"] if e["key"] in self._parts)

    def _require(self, *names: str) -> None:
        for name in names:
            if name != ORIGINAL and name not in self.conditions:
                raise PlanlensError(f"this run has no {name!r}: choose among {ORIGINAL}, {', '.join(self.conditions)}")

    def _distances(self, entry: dict[str, Any], pairs: list[Any], measures: Mapping[str, np.ndarray]) -> pd.DataFrame:
        rows = [
            {key: b[key] for key in ("step", "offset", "condition", *self._cut_columns)}
            | {"token_difference": b["tokens"] - a["tokens"]}
            | _labels(entry)
            for a, b in pairs
        ]
        return by_layer(pd.DataFrame(rows), self.layers, measures)


def load_run(path: PathLike) -> Run:
    """Open a run's folder, and check each of its files. No model is loaded."""
    folder = Folder(path, REPLAY)
    manifest = folder.manifest()
    if manifest is None:
        raise PlanlensError(f"{path} holds no run.json: give the folder that a replay wrote to")
    parts = Parts(folder, manifest).load()
    if missing := len(manifest["episodes"]) - len(parts):
        warn(f"{path} is unfinished, with {missing} episodes still to compute: run the same replay again")
    return Run(manifest, parts)


def _from_states(part: Part, pairs: list[Any]) -> dict[str, np.ndarray]:
    """Every distance between the two rows of each pair."""
    states = part.array("states")
    left, right = (states[[pair[side]["prompt"] for pair in pairs]] for side in (0, 1))
    return all_distances(left, right)


def _labels(entry: dict[str, Any]) -> dict[str, Any]:
    return {"episode": entry["id"], "task_id": entry["fields"]["task_id"]}


def _stacked(tables: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)[columns] if tables else pd.DataFrame(columns=columns)
