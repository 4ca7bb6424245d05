"""The progress bar."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm


def token_bar(tokens: int, label: str, shown: bool) -> Any:
    """A bar over tokens, with the time left. It waits a second, so that short calls print nothing."""
    return tqdm(
        total=tokens + 1e-3,  # shares of a batch are fractions, whose sum may round past the total
        desc=label,
        disable=not shown,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        smoothing=0.05,
        unit_scale=True,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} tokens, {elapsed} gone, {remaining} left",
    )


def episode_bar(episodes: Sequence[Any], label: str, shown: bool) -> Any:
    return tqdm(episodes, label, disable=not shown, delay=3, mininterval=1, unit=" episodes", leave=False)


def count_bar(total: int, label: str, shown: bool) -> Any:
    interval = 0.5 if sys.stderr.isatty() else 10
    return tqdm(
        total=total, desc=label, disable=not shown, delay=3, mininterval=interval, unit=" episodes", smoothing=0
    )
