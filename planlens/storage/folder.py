"""The one output folder: its lock, which of its files may be replaced, and whether it holds the same run.

A ledger in the folder names each file that planlens wrote there, with the analysis that wrote it and a checksum.
Any other file, or one that has changed since, is the user's, and is replaced only with `overwrite`.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from planlens.errors import PlanlensError
from planlens.files import PathLike, refuse_input, to_json, write_atomically, write_json
from planlens.hashing import digest
from planlens.storage.arrays import FORMAT_VERSION, check_format
from planlens.storage.provenance import differences

PAGE = "report.html"
CURE = "choose another folder, or replace it with --overwrite or overwrite=True"
_LEDGER = ".planlens.json"
_NAMED_BY_DIGEST = re.compile(r"[0-9a-f]{24}\.(safetensors|json)")  # an episode's results, or a remote job's id


@dataclass(frozen=True)
class Kind:
    """What one analysis writes. `outputs` are patterns of names, and `journals` are files that grow as it runs."""

    name: str
    title: str  # of its page
    outputs: tuple[str, ...]
    journals: tuple[str, ...] = ()

    @property
    def manifest(self) -> str:
        return f"{self.name}.json"


def figures(*names: str) -> tuple[str, ...]:
    """The outputs for a page's figures."""
    return tuple(f"figures/{name}.{suffix}" for name in names for suffix in ("png", "pdf"))


class Folder:
    """Making one checks the destination, and `with` holds its lock. With no path, it keeps nothing."""

    def __init__(self, path: PathLike | None, kind: Kind, overwrite: bool = False) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.kind = kind
        self.overwrite = overwrite
        self._lock = self.path and FileLock(self.path / ".lock", timeout=0)

    def check(self, *more: str) -> Self:
        """Refuse a place that cannot be written to, or where the analysis's files, or `more`, would destroy others."""
        if self.path is None:
            return self
        nearest = next(place for place in (self.path, *self.path.parents) if os.path.lexists(place))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            problem = "is not writable" if nearest.is_dir() else "is a file"
            raise PlanlensError(f"cannot write to {self.path}: {nearest} {problem}. Choose another folder")
        self._refuse_others(self._present([*self.kind.outputs, *self.kind.journals, self.kind.manifest, PAGE, *more]))
        return self

    def __enter__(self) -> Self:
        if self.path and self._lock:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
            except Timeout:
                raise PlanlensError(f"another run is writing to {self.path}: give each run its own folder") from None
            except OSError as error:
                raise PlanlensError(f"cannot write to {self.path}: {error.strerror}. Choose another folder") from None
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock:
            self._lock.release()

    def manifest(self) -> dict[str, Any] | None:
        """The record of the run that the folder holds."""
        if self.path is None or not (file := self.path / self.kind.manifest).is_file():
            return None
        try:
            manifest = json.loads(file.read_bytes())
        except ValueError as error:
            raise PlanlensError(f"{file} is damaged ({error}): {CURE}") from None
        check_format(manifest, self.kind.name, file)
        return manifest

    def resumed(self) -> dict[str, Any] | None:
        """The manifest of the run to go on from."""
        return None if self.overwrite else self.manifest()

    def refuse_changes(self, old: Mapping[str, Any], new: Mapping[str, Any], settings_only: bool = False) -> None:
        """`old` is the provenance of work in the folder. The settings can be compared before a model loads."""
        if changed := differences(old, new, settings_only):
            raise self.different_run(f"other {', '.join(changed)}")

    def different_run(self, why: str) -> PlanlensError:
        return PlanlensError(f"{self.path} holds a different run ({why}): {CURE}")

    def start(self, manifest: Mapping[str, Any], keep: Iterable[Path] = ()) -> None:
        """Record the run, and remove the tables and page of the one before, which no longer describe the folder.

        With `overwrite`, the stored work goes too, but for the files to `keep`.
        """
        if self.path is None:
            return
        self.check()
        ledger = self._ledger()
        removed = [self.path / name for name in self._present([*self.kind.outputs, PAGE])]
        if self.overwrite:
            own = [name for name in ledger if self._is_ours(name, ledger)]
            removed += [self.path / name for name in [*own, *self.kind.journals] if name != self.kind.manifest]
            stored = [*self.path.glob("states/*"), *self.path.glob("jobs/*")] if self.kind.manifest in own else []
            removed += {file for file in stored if _NAMED_BY_DIGEST.fullmatch(file.name)} - {*keep}
        for file in removed:
            refuse_input(file)
        self._record(ledger, dict.fromkeys([self.kind.manifest, *self.kind.journals]))
        for file in removed:
            file.unlink(missing_ok=True)
        self.write_manifest(manifest)

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        if self.path is not None:
            header = {"kind": self.kind.name, "format_version": FORMAT_VERSION}
            write_json(self.path / self.kind.manifest, header | dict(manifest))

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write outputs, by their names within the folder."""
        assert self.path is not None
        self._refuse_others([name for name in files if os.path.lexists(self.path / name)])
        self._record(self._ledger(), {name: digest(data) for name, data in files.items()})
        for name, data in files.items():
            write_atomically(self.path / name, data)

    def _present(self, patterns: Iterable[str]) -> list[str]:
        assert self.path is not None
        return [file.relative_to(self.path).as_posix() for pattern in patterns for file in self.path.glob(pattern)]

    def _refuse_others(self, names: list[str]) -> None:
        assert self.path is not None
        ledger = self._ledger()
        for name in names:
            refuse_input(self.path / name)
            if (self.path / name).is_dir():
                raise PlanlensError(f"cannot write {self.path / name}, which is a folder: move it, or choose another")
        for name in () if self.overwrite else names:
            if not self._is_ours(name, ledger):
                raise PlanlensError(
                    f"{self.path} already holds a {name} that is not from this run, or has changed since: "
                    f"move that file, {CURE}"
                )

    def _is_ours(self, name: str, ledger: Mapping[str, Any]) -> bool:
        """A plain `Report` may take the place of any page of ours, since recipes add to an analysis's page."""
        assert self.path is not None
        entry = ledger.get(name)
        if not entry or self.kind.name not in (entry["kind"], "report") or not (self.path / name).is_file():
            return False
        return None in entry["checksums"] or digest((self.path / name).read_bytes()) in entry["checksums"]

    def _ledger(self) -> dict[str, Any]:
        assert self.path is not None
        try:
            listed = dict(json.loads((self.path / _LEDGER).read_bytes())["files"])
        except (OSError, ValueError, LookupError, TypeError):
            listed = {}
        return (
            listed if any(entry["kind"] == self.kind.name for entry in listed.values()) else listed | self._unlisted()
        )

    def _unlisted(self) -> dict[str, Any]:
        """The first release kept no ledger. Its folders are known by their manifest, or by their page's title."""
        assert self.path is not None
        page = self.path / PAGE
        opening = page.read_bytes()[:600].decode(errors="replace") if page.is_file() else ""
        is_our_page = (
            f'initial-scale=1">\n<title>{self.kind.title}' in opening and "font: 16px/1.5 system-ui" in opening
        )
        if not (is_our_page or self._has_manifest()):
            return {}
        names = self._present([*self.kind.outputs, *self.kind.journals, self.kind.manifest, PAGE])
        names += self._present(["figures/*" if self.kind.name == "report" else "policy.json"]) if is_our_page else []
        return {name: {"kind": self.kind.name, "checksums": [None]} for name in names}

    def _has_manifest(self) -> bool:
        assert self.path is not None
        try:
            return json.loads((self.path / self.kind.manifest).read_bytes())["kind"] == self.kind.name
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def _record(self, ledger: dict[str, Any], checksums: Mapping[str, str | None]) -> None:
        """Called before the files are written. Each keeps its last checksum too, in case a kill comes between."""
        assert self.path is not None
        for name, checksum in checksums.items():
            old = ledger.get(name, {"kind": self.kind.name, "checksums": []})
            kind = old["kind"] if self.kind.name == "report" else self.kind.name
            ledger[name] = {"kind": kind, "checksums": [*filter(None, old["checksums"][-1:]), checksum]}
        write_atomically(self.path / _LEDGER, to_json({"format_version": FORMAT_VERSION, "files": ledger}).encode())
