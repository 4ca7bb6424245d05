"""One episode's results, held in memory or left in their file until they are needed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from planlens.storage.arrays import read_arrays, write_arrays

KIND = "episode results"


@dataclass(frozen=True, eq=False)
class Part:
    """`rows` are steps under conditions. The arrays are `states`, as [prompt, layer, ...], of which a row
    names its `prompt`; `distances` from the original, as [row, layer]; and `noise`, as [0 or 1, layer].
    """

    rows: list[dict[str, Any]]
    noise_step: int | None
    source: dict[str, np.ndarray] | Path

    def array(self, name: str) -> np.ndarray:
        arrays = read_arrays(self.source, KIND, [name])[0] if isinstance(self.source, Path) else self.source
        return arrays[name]

    def save(self, path: Path, provenance: dict[str, Any]) -> "Part":
        arrays = read_arrays(self.source, KIND)[0] if isinstance(self.source, Path) else self.source
        header = {"rows": self.rows, "noise_step": self.noise_step, "provenance": provenance}
        write_arrays(path, KIND, arrays, header)
        return Part(self.rows, self.noise_step, path)

    @classmethod
    def open(cls, path: Path) -> "Part":
        header = read_arrays(path, KIND, [])[1]
        return cls(header["rows"], header["noise_step"], path)
