"""A stress test on disk: `stress.json`, and JSON Lines files that gain a line as each episode ends."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planlens.agents.calls import Player, Server, drive
from planlens.agents.loop import ERRORS
from planlens.analyses.replay.folder import differences
from planlens.episodes.readers.chat import FORMAT_VERSION as EPISODE_FORMAT
from planlens.errors import PlanlensError
from planlens.files import locked, to_json, without_nan, write_atomically, write_json
from planlens.hashing import digest
from planlens.progress import count_bar
from planlens.storage.arrays import FORMAT_VERSION, check_format

Record = dict[str, Any]
MANIFEST, PILOT, EPISODES, SCORES = "stress.json", "pilot.jsonl", "episodes.jsonl", "scores.jsonl"
_TABLES = ("outcomes.csv", "steps.csv", "policies.csv", "comparisons.csv", "report.html")
_CURE = "choose another folder, or replace it with --overwrite or overwrite=True"


@dataclass(frozen=True)
class Trial:
    """One episode to play. `key` digests its task and policy, and `fields` go into its `meta`."""

    id: str
    key: str
    fields: Mapping[str, Any]
    play: Callable[[], Player[Record]]


class Journal:
    """With no folder, it keeps the records in memory alone."""

    def __init__(self, out: str | os.PathLike[str] | None, server: Server, batch_size: int, progress: bool) -> None:
        if batch_size < 1:
            raise PlanlensError("batch_size must be at least 1")
        self.path = None if out is None else Path(out).expanduser()
        self._server, self._batch_size, self._progress = server, batch_size, progress
        self._records: dict[str, dict[str, Record]] = {}

    @contextlib.contextmanager
    def opened(self, provenance: Record, wanted: Mapping[str, Sequence[Trial]], overwrite: bool) -> Iterator[None]:
        """Refuse a folder with episodes that this run would not make. It may hold fewer of them."""
        self._records, self._wanted = {name: {} for name in wanted}, wanted
        if self.path is None:
            yield
            return
        with locked(self.path):
            if overwrite:
                for name in (PILOT, EPISODES, SCORES):
                    (self.path / name).unlink(missing_ok=True)
            else:
                self._resume(self.path, provenance)
            for name in _TABLES:
                (self.path / name).unlink(missing_ok=True)
            self.write_manifest(provenance, complete=False)
            yield
            self.write_manifest(provenance, complete=True)

    def write_manifest(self, provenance: Record, complete: bool) -> None:
        assert self.path is not None
        header = {"kind": "stress", "format_version": FORMAT_VERSION, "complete": complete}
        write_json(self.path / MANIFEST, header | {"provenance": provenance})

    def run(self, name: str, trials: Sequence[Trial]) -> list[Record]:
        """The trials' records. One is played again if it ended in an error, or if its fields have changed."""
        records = self._records[name]
        for trial in trials:
            meta = records.get(trial.id, {}).get("meta", {})
            if meta.get("outcome") in ERRORS or any(meta.get(key) != value for key, value in trial.fields.items()):
                records.pop(trial.id, None)
        todo = [trial for trial in trials if trial.id not in records]
        self._rewrite(name)
        with count_bar(len(todo), "pilot" if name == PILOT else "episodes", self._progress) as bar:
            for record in drive(map(_labelled, todo), self._server, self._batch_size):
                line = to_json(without_nan(record))
                records[record["id"]] = json.loads(line)
                if self.path is not None:
                    with (self.path / name).open("a", encoding="utf-8") as file:
                        file.write(line + "\n")
                bar.update()
        self._rewrite(name)
        return [records[trial.id] for trial in trials]

    def records(self, name: str) -> list[Record]:
        return [self._records[name][trial.id] for trial in self._wanted[name] if trial.id in self._records[name]]

    def _rewrite(self, name: str) -> None:
        if self.path is not None:
            write_atomically(self.path / name, "".join(to_json(r) + "\n" for r in self.records(name)).encode())

    def _resume(self, path: Path, provenance: Record) -> None:
        if not (path / MANIFEST).exists():
            if taken := [name for name in (PILOT, EPISODES, SCORES, *_TABLES) if (path / name).exists()]:
                raise PlanlensError(f"{path} holds a {taken[0]} that is not from this run: {_CURE}")
            return
        old = read_manifest(path)["provenance"]
        ours, theirs = provenance["settings"], old["settings"]
        changed = differences(old, provenance) + [
            k for k in ours | theirs if digest(ours.get(k)) != digest(theirs.get(k))
        ]
        for name in (PILOT, EPISODES, SCORES):
            keys = {trial.id: trial.key for trial in self._wanted.get(name, ())}
            for record in read_records(path / name):
                if changed:
                    raise PlanlensError(f"{path} holds a different run (other {', '.join(changed)}): {_CURE}")
                if record["meta"].get("outcome") in ERRORS:  # its task may have been mended since
                    continue
                if keys.get(record["id"]) != record["meta"]["key"]:
                    raise PlanlensError(
                        f"{path} holds a different run: its episode {record['id']!r} is missing from this one, "
                        f"or its task, policy or probe has changed: {_CURE}"
                    )
                self._records[name][record["id"]] = record


def _labelled(trial: Trial) -> Player[Record]:
    record = yield from trial.play()
    meta = record["meta"] | dict(trial.fields) | {"key": trial.key}
    return {"planlens_format": EPISODE_FORMAT} | record | {"id": trial.id, "meta": meta}


def read_manifest(path: Path) -> Record:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except OSError:
        raise PlanlensError(f"{path} has no {MANIFEST}: give the folder that a stress test wrote") from None
    except ValueError as error:
        raise PlanlensError(f"{path / MANIFEST} is damaged ({error}): {_CURE}") from None
    check_format(manifest, "stress", path / MANIFEST)
    return manifest


def read_records(file: Path) -> list[Record]:
    """The whole lines. A kill may have cut the last one, whose episode is then played again."""
    records = []
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else [], 1):
        try:
            records.append(json.loads(line))
            records[-1]["id"], records[-1]["meta"]["key"]
        except (LookupError, TypeError, ValueError):
            raise PlanlensError(f"{file}, line {number} is damaged: remove that line, and run again") from None
    return records
