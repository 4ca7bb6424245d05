"""The progress bars."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from tqdm.auto import tqdm

_TIME = "{elapsed} gone, {remaining} left"


class _Shares:
    """Parts of a longer work's bar. Each bar that is opened inside that work fills the next part instead."""

    def __init__(self, bar: Any, tokens: Sequence[float]) -> None:
        self.bar = bar
        self.tokens = list(tokens)

    @contextlib.contextmanager
    def next(self, count: float) -> Iterator[Any]:
        share = self.tokens.pop(0) if self.tokens else 0
        end = self.bar.n + share
        with shares_of(self.bar):  # a bar inside this one has no part
            yield SimpleNamespace(update=lambda done: self.bar.update(share * done / max(1, count)))
        if share:
            self.bar.update(end - self.bar.n)


_SHARES: ContextVar[_Shares | None] = ContextVar("the parts of a longer work's bar", default=None)


def token_bar(tokens: float, label: str, shown: bool, unit: str = "tokens") -> Any:
    """A bar over tokens, with the time left. It waits a second, so that short calls print nothing."""
    if shares := _SHARES.get():
        return shares.next(tokens)
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} " + f"{unit}, {_TIME}"
    # Shares of a batch are fractions, whose sum may round past the total.
    return _bar(tokens + 1e-3, label, shown, bar_format=layout, unit_scale=True)


@contextlib.contextmanager
def shares_of(bar: Any, *tokens: float) -> Iterator[None]:
    """The successive passes inside take that many tokens each of a `token_bar`, and move it."""
    shares = _Shares(bar, tokens)
    token = _SHARES.set(shares)
    try:
        yield
    finally:
        _SHARES.reset(token)
    bar.update(sum(shares.tokens))


class StepBar(contextlib.AbstractContextManager["StepBar"]):
    """For episodes of at most that many steps in all. The time left falls as episodes end early."""

    def __init__(self, steps: int, label: str, shown: bool) -> None:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} steps{postfix}, " + _TIME
        self._bar = _bar(steps, label, shown, bar_format=layout)
        self._tokens = 0.0
        self._expected = steps
        self._ended = 0  # the steps of the episodes that are over

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def step(self, tokens: float) -> None:
        self._tokens += tokens if tokens > 0 else 0  # an endpoint may not say
        self._bar.set_postfix_str(f"{tqdm.format_sizeof(self._tokens)} tokens", refresh=False)
        self._bar.update(int(self._bar.n < self._bar.total))

    def end_episode(self, steps: int, most: int) -> None:
        self._ended += steps
        self._expected += steps - most
        self._bar.total = max(self._expected, self._bar.n)  # a step that is taken again has counted twice
        self._bar.update(max(0, self._ended - self._bar.n))  # an expert and the user's own loop ask no model of ours


def _bar(total: float, label: str, shown: bool, **look: Any) -> Any:
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        total=total, desc=label, disable=not shown, delay=1, mininterval=interval, miniters=0, smoothing=0, **look
    )


def episode_bar(episodes: Sequence[Any], label: str, shown: bool) -> Any:
    return tqdm(episodes, label, disable=not shown, delay=3, mininterval=1, unit=" episodes", leave=False)


def count_bar(total: int, label: str, shown: bool) -> Any:
    return _bar(total, label, shown, unit=" episodes")
