"""The nnsight back end on local weights, for architectures that TransformerLens lacks."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

from nnsight import TransformersModel

from planlens.models.engine.decoding import Batch, Decoded, decoded
from planlens.models.engine.jobs import Job
from planlens.models.engine.shipped import traces
from planlens.models.local.model import Forward, LocalModel


class TracedModel(LocalModel):
    backend = "nnsight"

    @property
    def wrapped(self) -> Any:
        self.ready()
        return self._envoy

    def _open(self) -> None:
        super()._open()
        self._envoy = TransformersModel(self._hf, task="text-generation", tokenizer=copy.deepcopy(self.tokenizer))

    def _forward(self, job: Job) -> Forward:
        self._require_parts(job["stops"])
        return traces.forward_of(self._envoy, job, self._setup)

    def _decode(self, batch: Batch, options: dict[str, Any]) -> list[Decoded]:
        self._require_parts(batch["stops"])
        with _open_ended():
            return decoded(
                batch, *traces.generate(self._envoy, [batch], self._setup | {"options": options})["results"][0]
            )


@contextlib.contextmanager
def _open_ended() -> Iterator[None]:
    """nnsight warns when a loop over generated tokens ends with the generation, as ours is meant to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*was never reached")
        yield
