"""Staying right in NDIF's sandbox. It is sent to the server, under the same rules as `kernel`.

The sandbox runs our code in one process and the model in another. A key-value cache that crosses their socket lands on
the model's first GPU, gives every tensor-parallel rank the first rank's heads, and must stay under 4 GiB.
So passes there use no cache. Attention to spans cannot do without one, and is first shown to be safe.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from planlens.models.engine.shipped.editing import MISUSE
from planlens.models.engine.shipped.kernel import has_keys, run_job

if TYPE_CHECKING:
    from planlens.models.engine.types import Forward, Job, Pass, Setup

TRIAL_TOKENS = 12
TRIAL_TOLERANCE = 0.05  # bfloat16 moves the first layer's heads by under 1%, and another rank's heads by about 100%


def without_cache(job: Job) -> Job:
    """The job with passes that each compute their ancestors again.

    Neighbouring passes are joined, so that this happens seldom. None holds more than the longest prompt and a chunk.
    """
    chunk = max(stop - start for start, stop, _, _ in job["passes"])
    most_tokens = int(job["positions"].max()) + 1 + chunk
    passes: list[Pass] = []
    for start, stop, _, _ in job["passes"]:
        if passes and job["packed"]:
            earlier = passes[-1][0]
            if int(job["positions"][earlier]) + stop - earlier <= most_tokens:
                start = passes.pop()[0]
        passes.append((start, stop, False, False))
    return {**job, "passes": passes}


def require_faithful_cache(job: Job, setup: Setup, forward: Forward) -> None:
    """Refuse a job of attention to spans, unless a few tokens give the same heads with a cache as without."""
    half = TRIAL_TOKENS // 2
    nodes = torch.arange(TRIAL_TOKENS)
    trial: Job = {
        **job,
        "spans": 0,
        "edits": [],
        "hides": [],
        "packed": True,
        "tokens": job["tokens"][nodes % len(job["tokens"])],
        "positions": nodes,
        "ends": torch.full_like(nodes, TRIAL_TOKENS),
        "read_nodes": nodes[half:],
        "read_rows": nodes[:half],
        "read_counts": torch.ones_like(nodes[:half]),
        "score_nodes": nodes[:0],
    }
    whole, cache, _ = run_job({**trial, "passes": [(0, TRIAL_TOKENS, False, True)]}, setup, forward)
    assert cache is not None
    devices = {layer.keys.device for layer in cache.layers if has_keys(layer)}
    if len(devices) > 1:
        raise ValueError(
            f"{MISUSE}attention cannot be read at these layers, since they span several GPUs and the server's sandbox "
            "moves a key-value cache to the first: read earlier layers, or run the model on your own GPUs"
        )
    halves = [(0, half, False, True), (half, TRIAL_TOKENS, True, False)]
    cached = run_job({**trial, "passes": halves}, setup, forward)[0]
    slot = [site for site, _ in job["taps"]].index("heads")
    expected = whole["states"][slot]
    if not (cached["states"][slot] - expected).norm() <= TRIAL_TOLERANCE * expected.norm():
        raise ValueError(
            f"{MISUSE}attention cannot be read on this server, whose sandbox changes a key-value cache, as it does "
            "under tensor parallelism: run the model on your own GPUs"
        )
