"""Trees to jobs for the kernel, and its results back to one readout for each tree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from planlens.errors import PlanlensError
from planlens.layers import Layer
from planlens.prompts.tree import Tree

Tap = tuple[str, Layer]  # a site and a layer
Job = dict[str, Any]
Pass = tuple[int, int, bool, bool]  # first node, one past the last, reads the cache, keeps the cache


@dataclass(frozen=True, eq=False)
class Readout:
    """For one tree: states as [prompt, tap, ...], and per-token values for each prompt and each pair."""

    states: np.ndarray
    logprobs: list[np.ndarray]
    divergences: list[np.ndarray]


def batches(trees: Iterable[Tree], tokens: int) -> Iterator[list[Tree]]:
    """Neighbouring trees, up to a number of tokens. A larger or an isolated tree goes alone."""
    batch: list[Tree] = []
    for tree in trees:
        if batch and (tree.isolated or batch[0].isolated or sum(map(len, batch)) + len(tree) > tokens):
            yield batch
            batch = []
        batch.append(tree)
    if batch:
        yield batch


def is_packed(tree: Tree, chunk: int) -> bool:
    """Whether passes need our mask. A short isolated prompt gets the model's own plain pass."""
    return tree.sharing == "tree" and not (tree.isolated and len(tree) == tree.depth <= chunk)


def schedule(tree: Tree, chunk: int, start: int = 0, recompute: int = 0, keep_cache: bool = False) -> list[Pass]:
    """Cut the nodes from `start` on into even passes of at most `chunk`.

    A pass with at most `recompute` earlier tokens computes them again, where moving a cache costs more.
    """
    if not is_packed(tree, chunk):
        roots = [*np.flatnonzero(tree.positions == 0).tolist(), len(tree)]
        return [(first, stop, False, False) for first, stop in pairwise(roots)]
    size = max(1, (chunk - recompute) * 3 // 4 if tree.isolated else chunk - recompute)
    cuts = np.linspace(start, len(tree), -(-(len(tree) - start) // size) + 1).round().astype(int).tolist()
    cached = [int(tree.positions[first]) > recompute for first in cuts[:-1]]
    return list(zip(cuts[:-1], cuts[1:], cached, [*cached[1:], keep_cache], strict=True))


def make_job(tree: Tree, chunk: int, start: int = 0, recompute: int = 0, keep_cache: bool = False) -> Job:
    def tensor(values: Any) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, dtype=np.int64))

    counts = [len(nodes) for nodes in tree.reads]
    score_nodes = np.unique(np.concatenate([nodes[:-1] for nodes in tree.scores]))
    return {
        "tokens": tensor(tree.tokens),
        "positions": tensor(tree.positions),
        "ends": tensor(tree.ends),
        "packed": is_packed(tree, chunk),
        "passes": schedule(tree, chunk, start, recompute, keep_cache),
        "read_nodes": tensor(np.concatenate(tree.reads)),
        "read_rows": tensor(np.repeat(np.arange(len(counts)), counts)),
        "read_counts": tensor(counts).clamp(min=1),
        "every_block": len(score_nodes) > 0,
        "score_nodes": tensor(score_nodes),
        "score_rows": [tensor(np.searchsorted(score_nodes, nodes[:-1])) for nodes in tree.scores],
        "targets": [tensor(tree.tokens[nodes[1:]]) for nodes in tree.scores],
        "pairs": tree.pairs,
    }


def sizes(trees: Sequence[Tree]) -> list[tuple[int, int]]:
    """Each tree's number of prompts and of pairs."""
    return [(len(tree.last), len(tree.pairs)) for tree in trees]


def split_result(result: dict[str, Any], parts: Sequence[Sequence[int]]) -> Iterator[Readout]:
    """Part the result of a merged tree, given the `sizes` of the trees that went into it."""
    row = pair = 0
    for rows, pairs in parts:
        taps = [state[row : row + rows].float().numpy() for state in result["states"]]
        if len({tap.shape for tap in taps}) > 1:
            raise PlanlensError("these layers differ in width at this site: read them in separate calls")
        readout = Readout(
            np.stack(taps, axis=1) if taps else np.empty((rows, 0, 0), np.float32),
            [values.numpy().astype(float) for values in result["logprobs"][row : row + rows]],
            [values.numpy().astype(float) for values in result["divergences"][pair : pair + pairs]],
        )
        if any((np.isnan(values) | np.isposinf(values)).any() for values in [*taps, *readout.logprobs]):
            raise PlanlensError("the model gave NaN or infinity: load it in float32 or bfloat16, not float16")
        row, pair = row + rows, pair + pairs
        yield readout
