"""A run on disk: `run.json`, which lists the episodes, and a safetensors file for each finished one."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planlens.analyses.replay.part import Part
from planlens.errors import PlanlensError, warn
from planlens.files import write_json
from planlens.hashing import digest
from planlens.storage.arrays import FORMAT_VERSION, check_format

# The provenance that decides whether two results are of one run. Devices and versions may differ.
SETTINGS = ("conditions", "layers", "site", "read", "behaviour", "keep_reasoning", "guard_after", "seed")
_MODEL = ("weights", "revision", "config", "precision", "hooks", "template", "template_options", "tokenizer")
_OUTPUTS = ("signal.csv", "decay.csv", "episodes.csv", "behaviour.csv", "report.html")
_FIGURES = ("decay", "layers", "heatmap", "behaviour")
_EXTRAS = ("summary.json", *(f"figures/{name}.{suffix}" for name in _FIGURES for suffix in ("png", "pdf")))


def identity(provenance: Mapping[str, Any]) -> dict[str, str]:
    """Known weights identify a model wherever it was loaded from. Otherwise its name and revision do."""
    keys = {*SETTINGS, *_MODEL} - {"revision"} if provenance.get("weights") else {*SETTINGS, *_MODEL, "model"}
    return {key: digest(provenance.get(key)) for key in sorted(keys)}


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    ours, theirs = identity(a), identity(b)
    return [key for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.jobs = self.path / "jobs"

    def manifest(self) -> dict[str, Any] | None:
        file = self.path / "run.json"
        if not file.is_file():
            return None
        try:
            manifest = json.loads(file.read_bytes())
        except ValueError as error:
            raise PlanlensError(f"{file} is damaged ({error}): choose another folder, or remove it") from None
        check_format(manifest, "run", file)
        return manifest

    def part_file(self, manifest: Mapping[str, Any], entry: Mapping[str, Any]) -> Path:
        return self.path / "states" / f"{digest(entry['key'], identity(manifest['provenance']))}.safetensors"

    def finished(self, manifest: Mapping[str, Any], repair: bool = False) -> dict[str, Part]:
        """The parts on disk, by key. With `repair`, a damaged one counts as not yet computed."""
        parts = {}
        for entry in manifest["episodes"]:
            file = self.part_file(manifest, entry)
            try:
                if file.exists():
                    parts[entry["key"]] = Part.open(file)
            except PlanlensError:
                if not repair:
                    raise
                warn(f"{file} is damaged, so episode {entry['id']!r} is computed again")
        return parts

    def check(self, provenance: Mapping[str, Any], keys: set[str], settings_only: bool = False) -> None:
        """Refuse a folder with results that this run would not make. It may hold fewer of them."""
        old = self.manifest()
        cure = "choose another folder, or replace it with --overwrite or overwrite=True"
        if old is None:
            if taken := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise PlanlensError(f"{self.path} holds a {taken[0]} that is not from this run: {cure}")
            return
        done = [entry for entry in old["episodes"] if self.part_file(old, entry).exists()]
        changed = [key for key in differences(old["provenance"], provenance) if key in SETTINGS or not settings_only]
        if done and changed:
            raise PlanlensError(f"{self.path} holds a different run (other {', '.join(changed)}): {cure}")
        if stale := [entry["id"] for entry in done if entry["key"] not in keys]:
            raise PlanlensError(
                f"{self.path} holds a different run: its episode {stale[0]!r} is missing from this one or has "
                f"other tokens (another text, plan, template, tokenizer or donor): {cure}"
            )

    def start(self, manifest: Mapping[str, Any], overwrite: bool = False) -> None:
        """Record the run, and remove the tables of the one before, which no longer describe the folder."""
        old = None
        with contextlib.suppress(PlanlensError):
            old = self.manifest()
        if overwrite and old is not None:
            for entry in old["episodes"]:
                self.part_file(old, entry).unlink(missing_ok=True)
            shutil.rmtree(self.jobs, ignore_errors=True)
        for name in [*_OUTPUTS, *(_EXTRAS if old else ())]:
            (self.path / name).unlink(missing_ok=True)
        write_json(self.path / "run.json", {"kind": "run", "format_version": FORMAT_VERSION, **manifest})
