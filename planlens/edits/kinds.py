"""The edits. Give one or a list as `edits=`; at one place they are made in the list's order.

`at` says at which tokens:
    "all"       every token, generated or scored ones too
    "prompt"    the prompt's tokens
    "last"      the prompt's last token
    "new"       generated or scored tokens. The first of them is written unedited, from the last prompt token.
    "onward"    the prompt's last token and the new ones: every token from which the reply is written
    "span:TAG"  the text with that tag, in an episode or a list of messages
    positions   a number, a list or a slice of the prompt's; a slice with no end goes on through the new tokens

A direction is a vector, a `Probe` (its unit direction), or a `PairedDiff` or `Activations` (the mean at each layer).
Heads are pairs of (layer, head).
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

At = str | int | slice | Sequence[int]
Heads = Sequence[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Add:
    """Add `strength` times a direction to the output of `layers`, by default the direction's own.

    If `relative`, what is added has `strength` times the norm of each token's residual. With `heads`, only the part of
    the direction that they can write is added, to their layers' attention output, and scaled to the direction's norm.
    `at` is `"all"`, `"prompt"`, `"last"`, `"new"`, `"onward"` (the last and the new), `"span:TAG"` or positions.
    """

    direction: Any
    layers: Any = None
    strength: float = 1.0
    _: KW_ONLY
    relative: bool = False
    heads: Heads | None = None
    at: At = "all"


@dataclass(frozen=True, eq=False)
class Project:
    """Remove the component along a direction from the output of `layers`. `at` is as for `Add`."""

    direction: Any
    layers: Any = None
    _: KW_ONLY
    at: At = "all"


@dataclass(frozen=True, eq=False)
class Ablate:
    """Set the output of heads, pairs of (layer, head), to zero, or to its `mean` in states captured at `"heads"`."""

    heads: Heads
    mean: Any = None
    _: KW_ONLY
    at: At = "all"


@dataclass(frozen=True, eq=False)
class Patch:
    """Put `Activations` from another run in place, at their site and `layers`, and only for `heads` if given.

    Each prompt takes the row of its episode and step, or of its place in the list; a single row serves every prompt.
    It goes to the last prompt token, or to `at`. States read with `read="tokens"` go each to its own token,
    counted from the prompt's end.
    """

    states: Any
    layers: Any = None
    _: KW_ONLY
    heads: Heads | None = None
    at: At | None = None


@dataclass(frozen=True, eq=False)
class Hide:
    """Keep the later tokens among `at` from attending to a `span`, given as `"span:TAG"` or positions.

    Every token keeps its position, as when keys and values are evicted. It works in `capture` and `logprobs`.
    """

    span: At
    _: KW_ONLY
    at: At = "all"


Edit = Add | Project | Ablate | Patch | Hide
