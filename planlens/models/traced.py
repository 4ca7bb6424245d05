"""The nnsight back end on local weights, for architectures that TransformerLens lacks."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from nnsight import TransformersModel

from planlens.layers import EMBED, FINAL_NORM
from planlens.models import traces
from planlens.models.anatomy import Anatomy
from planlens.models.decoding import Batch, Decoding
from planlens.models.jobs import Job, Tap
from planlens.models.local import Forward, LocalModel


class TracedModel(LocalModel):
    backend = "nnsight"

    @property
    def wrapped(self) -> Any:
        self.ready()
        return self._envoy

    def _open(self) -> None:
        super()._open()
        self._envoy = TransformersModel(self._hf, task="text-generation", tokenizer=copy.deepcopy(self.tokenizer))

    def _forward(self, job: Job, taps: list[Tap]) -> Forward:
        if self._is_ready:
            self._require_parts(taps)
        return traces.forward_of(self._envoy, job, self._setup | trace_setup(self._anatomy, taps))

    def _decode(self, batch: Batch, options: dict[str, Any], decoding: Decoding) -> torch.Tensor:
        setup = self._setup | trace_setup(self._anatomy, []) | {"options": options, "temperature": decoding.temperature}
        with _open_ended():
            return traces.generate(self._envoy, [batch], setup)["results"][0]


def trace_setup(anatomy: Anatomy, taps: list[Tap]) -> dict[str, Any]:
    """What the traces need beside the kernel's setup. Taps are in the order that the model reaches them."""
    last = taps[-1][1] if taps else FINAL_NORM
    return {
        "taps": [anatomy.locate(tap) for tap in taps],
        "last_block": None if last == FINAL_NORM else 0 if last == EMBED else last,
        **{name: getattr(anatomy, name) for name in ("embed", "blocks", "final_norm", "unembed")},
    }


@contextlib.contextmanager
def _open_ended() -> Iterator[None]:
    """nnsight warns when a loop over generated tokens ends with the generation, as ours is meant to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*was never reached")
        yield
