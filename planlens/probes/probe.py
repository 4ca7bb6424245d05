"""A fitted probe, and its file."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from planlens.errors import PlanlensError, warn
from planlens.files import PathLike, note_input, write_atomically
from planlens.hashing import digest
from planlens.layers import Layer
from planlens.probes.thresholds import Calibration
from planlens.storage.activations import Activations, as_array
from planlens.storage.arrays import packed_arrays, read_arrays


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """`value = state @ weights + bias` at one layer. A row is active where its label is above `tau`.

    `provenance` is that of the states that it was fitted on, and `training` says how it was fitted.
    """

    kind: str
    layer: Layer
    site: str
    weights: np.ndarray
    bias: float
    tau: float
    provenance: dict[str, Any]
    training: dict[str, Any]
    _calibration: Calibration

    def __repr__(self) -> str:
        model = self.provenance.get("model", "your own states")
        place = f"{self.site} at layer {self.layer}, width {len(self.weights)}"
        return f"Probe({self.kind}, {model}, {place}, τ = {self.tau:.3g})"

    @property
    def direction(self) -> np.ndarray:
        """The weights as a unit vector."""
        return self.weights / np.linalg.norm(self.weights)

    def predict(self, states: Any) -> np.ndarray:
        """The value for each row of `Activations` or of an array. For ridge it is in the labels' units."""
        if isinstance(states, Activations):
            states = states.at(self._layer_in(states))
        array = as_array(states)
        array = array.reshape(len(array) if array.ndim > 1 else 1, -1)
        if array.shape[1] != len(self.weights):
            raise PlanlensError(
                f"the probe has width {len(self.weights)} and these states {array.shape[1]}: to use it on another "
                "model, fit a linear map on paired states with map_probe"
            )
        if not np.isfinite(array).all():
            raise PlanlensError("these states hold NaN or infinity: capture them again in float32")
        return array @ self.weights + self.bias

    def probability(self, states: Any, *, isotonic: bool = False) -> np.ndarray:
        """The chance that each row is active, recalibrated on the training data if `isotonic`."""
        return self._calibration.probability(self.predict(states), isotonic)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `load_probe` opens."""
        write_atomically(path, self._packed())

    def _packed(self) -> bytes:
        header = {key: value for key, value in vars(self).items() if key not in ("weights", "_calibration")}
        header |= {"slope": self._calibration.slope, "intercept": self._calibration.intercept}
        return packed_arrays("probe", {"weights": self.weights, "curve": self._calibration.curve}, {"probe": header})

    def _identity(self) -> list[Any]:
        return [digest(self.weights.tolist()), self.bias, self.layer]

    def _check_reading(self, states: Activations) -> None:
        ours, theirs = self.provenance.get("read"), states.provenance.get("read")
        if self.site != states.site:
            warn(f"this probe was fitted at {self.site}, and these states are from another site ({states.site})")
        if ours and theirs and ours != theirs:
            warn(f"this probe was fitted with read={ours!r}, and these states are another reading ({theirs!r})")

    def _layer_in(self, states: Activations) -> Layer:
        if not same_model(self.provenance, states.provenance):
            warn(
                f"this probe was fitted on {self.provenance['model']}, and these states are from another model "
                f"({states.provenance['model']}): transfer_probe measures whether it holds there"
            )
        self._check_reading(states)
        if self.layer in states.layers:
            return self.layer
        if len(states.layers) > 1:
            raise PlanlensError(
                f"the probe reads layer {self.layer}, which these states lack: capture it, or select one"
            )
        warn(
            f"this probe was fitted on layer {self.layer}, and these states are from another layer ({states.layers[0]})"
        )
        return states.layers[0]


def load_probe(path: PathLike) -> Probe:
    """Open what `Probe.save` wrote."""
    arrays, header = read_arrays(path, "probe")
    note_input(path)
    fields = header["probe"]
    calibration = Calibration(fields.pop("slope"), fields.pop("intercept"), arrays["curve"])
    return Probe(weights=arrays["weights"], _calibration=calibration, **fields)


def as_probe(probe: Probe | PathLike) -> Probe:
    if not isinstance(probe, Probe | str | os.PathLike):
        raise PlanlensError(f"give a Probe or its file, not a {type(probe).__name__}: a result has one as .probe")
    return probe if isinstance(probe, Probe) else load_probe(probe)


def same_model(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """False only where both are known. Weights tell, unless one side is remote or in another precision."""
    if "model" not in a or "model" not in b:
        return True
    if a.get("weights") and b.get("weights") and a.get("precision") == b.get("precision"):
        return a["weights"] == b["weights"]
    revisions = {a.get("revision"), b.get("revision")} - {None}
    return a["model"] == b["model"] and len(revisions) < 2
