"""What a model is asked when it differentiates a score by its attention, and what it gives."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int


@dataclass(frozen=True, eq=False)
class Stretch:
    """The end of a sequence. Its queries are the tokens from `start` up to the last, which is only predicted.

    The score is the sum of the log-probabilities at the positions `scored`, which all come after `start`.
    `watched` are sets of queries whose attention is wanted too.
    """

    ids: Int[np.ndarray, "position"]
    start: int
    scored: Int[np.ndarray, "scored"]
    watched: tuple[Int[np.ndarray, "query"], ...] = ()

    @property
    def queries(self) -> Int[np.ndarray, "query"]:
        return np.arange(self.start, len(self.ids) - 1)


@dataclass(frozen=True, eq=False)
class Influence:
    """For one stretch: its score, and the score's gradient by a bias on each key's attention logits.

    The bias is the same for every query of the stretch, every head and every layer. `attention` is summed over each
    watched set of queries, and is the mean over the heads of some layers. It is NaN where the pass did not show it.
    """

    logprob: float
    gradient: Float[np.ndarray, "key"]
    attention: Float[np.ndarray, "watched key"]
