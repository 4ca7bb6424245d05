"""What a prompt costs under a provider's prefix cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from planlens.episodes.message import Message
from planlens.errors import PlanlensError
from planlens.prompts.tree import common_prefix


@dataclass(frozen=True)
class Prices:
    """A provider's terms for its prefix cache. A plain input token costs 1.

    Args:
        cached: What a token costs that is read from the cache.
        written: What a token costs that is written to it.
        least: The fewest tokens that are cached.
        increment: The cache is read in whole multiples of this many tokens.
        lifetime: The seconds without a request after which the cache is gone. It counts only where a log has times.
    """

    cached: float = 0.1
    written: float = 1.0
    least: int = 0
    increment: int = 1
    lifetime: float | None = None

    def __post_init__(self) -> None:
        numbers = [self.cached, self.written, self.least, self.increment - 1, self.lifetime or 0]
        if not all(isinstance(number, Real) and 0 <= number < math.inf for number in numbers) or self.cached > 1:
            raise PlanlensError(
                "the cached price is a share from 0 to 1, increment is at least 1, and nothing is negative"
            )

    @classmethod
    def of(cls, given: "str | Prices") -> "Prices":
        if not isinstance(given, Prices) and str(given).lower() not in PRICES:
            raise PlanlensError(f"there are no prices of {given!r}: use {' or '.join(PRICES)}, or planlens.Prices")
        return given if isinstance(given, Prices) else PRICES[given.lower()]

    def cost(self, tokens: Any, uncached: Any, idle: Any = math.nan) -> Any:
        """Of prompts whose last `uncached` tokens differ from those of the prompt `idle` seconds before."""
        shared = (tokens - uncached) // self.increment * self.increment
        is_missed = (shared < self.least) | (idle > (self.lifetime or math.inf))
        read = np.where(is_missed, 0, shared)
        return self.cached * read + np.where(tokens < self.least, 1, self.written) * (tokens - read)


PRICES = {"anthropic": Prices(0.1, 1.25, 1024, lifetime=300), "openai": Prices(0.1, 1.0, 1024, 128, 300)}


def idle_seconds(messages: Sequence[Message], earlier: int | None, later: int) -> float:
    """The time between two replies, which stands for that between their requests. NaN if it is not known."""
    start = None if earlier is None else messages[earlier].timestamp
    end = messages[later].timestamp
    return math.nan if start is None or end is None else end - start


class Meter:
    """One episode's prompts in order. The cache holds the step before, so changing early text has a price."""

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []  # the latest step's prompt, and those of the extra calls since

    def uncached(self, units: np.ndarray, tokens: float) -> float:
        """Of a step's prompt. `units` are its token ids, or its bytes where only the count of `tokens` is known."""
        uncached = self._not_held(units, tokens)
        self._held = [units]
        return uncached

    def cached_aside(self, units: np.ndarray, tokens: float) -> float:
        """Of an extra call's prompt, such as the gate's, which takes nothing out of the cache."""
        cached = tokens - self._not_held(units, tokens)
        self._held.append(units)
        return cached

    def _not_held(self, units: np.ndarray, tokens: float) -> float:
        shared = max((common_prefix(units, earlier) for earlier in self._held), default=0)
        return float(np.round(tokens * (1 - shared / max(1, len(units)))))
