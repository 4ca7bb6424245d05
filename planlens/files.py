"""Writing files so that a kill leaves no half of one, and text stays text."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planlens.errors import PlanlensError

if TYPE_CHECKING:
    import pandas as pd


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise PlanlensError(f"cannot write {path}: {error.strerror}. Choose another place") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise PlanlensError(f"another run is writing to {folder}: give each run its own folder") from None
    except OSError as error:
        raise PlanlensError(f"cannot write to {folder}: {error.strerror}. Choose another folder") from None
    with lock:
        yield


def without_nan(value: Any) -> Any:
    """JSON has no NaN, so null stands for a number that does not exist."""
    if hasattr(value, "to_records"):
        value = value.to_dict("records")
    if isinstance(value, Mapping):
        return {str(key): without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that also takes NumPy's numbers and arrays."""
    return json.dumps(value, indent=indent, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (to_json(value, indent=1) + "\n").encode())


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    texts = {name: table[name].map(as_text) for name in table if table[name].dtype.kind == "O"}
    write_atomically(path, table.assign(**texts).rename(columns=as_text).to_csv(index=False).encode(errors="replace"))
