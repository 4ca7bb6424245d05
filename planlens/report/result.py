"""The one shape of an analysis's result."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from planlens.files import PathLike, as_csv
from planlens.storage.folder import Folder, Kind
from planlens.storage.provenance import differences

if TYPE_CHECKING:  # matplotlib is slow to import
    from planlens.report.page import Report


class Result:
    """Every analysis gives one. `notes` say what to know before trusting it, and `provenance` how it was made."""

    _kind: Kind
    notes: list[str]
    provenance: dict[str, Any]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that `save` writes, by name."""
        names = [name.removesuffix(".csv") for name in self._kind.outputs if name.endswith(".csv")]
        return {name: getattr(self, name) for name in names}

    def report(self) -> "Report":
        """The page that `save` writes. You can add to it, and save it yourself."""
        from planlens.report.page import Report

        report = Report(self._kind.title)
        report.note(*(note.removesuffix(".") + "." for note in self.notes))
        self._fill(report)
        lines = [(key, str(value)) for key, value in self.provenance.items()]
        report.table(pd.DataFrame(lines, columns=["item", "value"]), "Provenance", folded=True)
        return report

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """Write the tables and `report.html`. Files that another run or you put there need `overwrite`."""
        with Folder(out, self._kind, overwrite).check() as folder:
            old = folder.manifest() if not overwrite or folder._has_manifest() else None
            holds_work = old is not None and (old.get("episodes") or "complete" in old)
            if old and holds_work and not overwrite:
                folder.refuse_changes(old["provenance"], self.provenance)
            if not (old and holds_work) or differences(old["provenance"], self.provenance):
                folder.start({"provenance": self.provenance, "notes": self.notes, "episodes": []})
            self._write(folder)

    def _saved(self, out: PathLike | None, overwrite: bool) -> Self:
        if out is not None:
            self.save(out, overwrite=overwrite)
        return self

    def _write(self, folder: Folder) -> Self:
        """Into the folder that holds this result's own work."""
        if folder.path is not None:
            with folder:
                folder.write(self._files())
        return self

    def _files(self) -> dict[str, bytes]:
        return {f"{name}.csv": as_csv(table) for name, table in self.tables.items()} | self.report()._files()

    def _fill(self, report: "Report") -> None:
        raise NotImplementedError


class ResultTable(Result, pd.DataFrame):
    """The result of an analysis that has one table. It is that DataFrame, with the members of `Result` too."""

    _metadata: ClassVar[list[str]] = ["notes", "provenance"]

    def __init__(self, table: pd.DataFrame, notes: list[str], provenance: dict[str, Any]) -> None:
        super().__init__(table)
        self.notes = notes
        self.provenance = provenance

    @property
    def _constructor(self) -> Callable[..., pd.DataFrame]:
        return pd.DataFrame  # what is made from a result is a plain table

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {self._kind.outputs[0].removesuffix(".csv"): pd.DataFrame(self)}
