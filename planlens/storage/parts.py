"""Work that is stored an episode at a time, so that a stopped run resumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from planlens.errors import PlanlensError, warn
from planlens.hashing import digest
from planlens.storage.arrays import read_arrays, write_arrays
from planlens.storage.folder import Folder
from planlens.storage.provenance import identity

_KIND = "episode results"


@dataclass(frozen=True, eq=False)
class Part:
    """One episode's results: a `header` of plain values, and arrays, which stay in their file until they are needed."""

    header: dict[str, Any]
    source: Mapping[str, np.ndarray] | Path

    def array(self, name: str) -> np.ndarray:
        arrays = read_arrays(self.source, _KIND, [name])[0] if isinstance(self.source, Path) else self.source
        return arrays[name]

    def save(self, path: Path, provenance: Mapping[str, Any]) -> "Part":
        arrays = read_arrays(self.source, _KIND)[0] if isinstance(self.source, Path) else self.source
        write_arrays(path, _KIND, arrays, self.header | {"provenance": provenance})
        return Part(self.header, path)

    @classmethod
    def open(cls, path: Path) -> "Part":
        """It reads every array once, to check it."""
        _, header = read_arrays(path, _KIND)
        return cls(header, path)


class Parts:
    """The parts of the run that a manifest describes. Each of its `episodes` has an `id` and a `key`.

    A file is named by its episode's key and the run's identity, so results of two runs never mix.
    """

    def __init__(self, folder: Folder, manifest: Mapping[str, Any]) -> None:
        self.folder = folder
        self.manifest = manifest
        self.done: dict[str, Part] = {}  # by key

    def file(self, key: str) -> Path:
        assert self.folder.path is not None
        return self.folder.path / "states" / f"{digest(key, identity(self.manifest['provenance']))}.safetensors"

    def load(self, repair: bool = False) -> dict[str, Part]:
        """The parts on disk. With `repair`, a damaged one counts as not yet computed."""
        for entry in self._stored():
            try:
                self.done[entry["key"]] = Part.open(self.file(entry["key"]))
            except PlanlensError:
                if not repair:
                    raise
                warn(f"{self.file(entry['key'])} is damaged, so episode {entry['id']!r} is computed again")
        return self.done

    def check(
        self, settings_only: bool = False, is_outdated: Callable[[str, Path], bool] = lambda episode, file: False
    ) -> dict[str, Path]:
        """Refuse a folder with results that this run would not make. It may hold fewer of them.

        The exception is a result that an earlier release computed wrongly. The files of those are returned by episode.
        """
        old = Parts(self.folder, self.folder.resumed() or {"episodes": []})
        keys = {entry["key"] for entry in self.manifest["episodes"]}
        outdated = {}
        if old._stored():
            self.folder.refuse_changes(old.manifest["provenance"], self.manifest["provenance"], settings_only)
        for entry in old._stored():
            if entry["key"] in keys:
                continue
            if not is_outdated(entry["id"], old.file(entry["key"])):
                raise self.folder.different_run(
                    f"its episode {entry['id']!r} is missing from this one, or has another text, plan, template, "
                    "tokenizer or donor"
                )
            outdated[entry["id"]] = old.file(entry["key"])
        return outdated

    def has_earlier_work(self) -> bool:
        return bool(Parts(self.folder, self.folder.resumed() or {"episodes": []})._stored())

    def add(self, key: str, part: Part) -> None:
        self.done[key] = part if self.folder.path is None else part.save(self.file(key), self.manifest["provenance"])

    def _stored(self) -> list[dict[str, Any]]:
        return [entry for entry in self.manifest["episodes"] if self.folder.path and self.file(entry["key"]).exists()]
