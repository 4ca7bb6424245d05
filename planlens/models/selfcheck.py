"""The check that every model passes when it loads: short cuts must agree with plain passes."""

import numpy as np
import torch
from torch import Tensor

from planlens.layers import EMBED, FINAL_NORM
from planlens.models.anatomy import Anatomy
from planlens.models.engine.jobs import Reading, make_job
from planlens.models.engine.types import Job, Result, Tap
from planlens.prompts.tree import Prompt, Sharing, Tree


def check_job(vocabulary: int, sharing: Sharing, taps: list[Tap]) -> Job:
    """A few prompts that branch and nest, in chunks so small that the cache is both cut and gathered."""
    ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 4 + 2, 16)
    sequences = [ids[:9], ids[:6], np.r_[ids[:3], ids[9:]]]
    prompts = [Prompt(s.astype(np.int32), np.array([len(s) - 1]), scored=1) for s in sequences]
    return make_job(Tree(prompts, sharing=sharing), Reading(taps), chunk=6)


def check_taps(anatomy: Anatomy, parts: bool) -> list[Tap]:
    """With `parts`, the first four are block 0's input, its attention's and MLP's writes, and its output."""
    inner: list[Tap] = [("attn_out", 0), ("mlp_out", 0)] if parts else []
    last: list[Tap] = [("resid", anatomy.count - 1)] if anatomy.count > 1 else []
    return [("resid", EMBED), *inner, ("resid", 0), *last, ("resid", FINAL_NORM)]


def close(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype in (torch.float32, torch.float64) else 0.15
    return a.shape == b.shape and bool((a.float() - b.float()).norm() <= tolerance * b.float().norm())


def agree(a: list[Tensor], b: list[Tensor], dtype: torch.dtype) -> bool:
    return all(close(x, y, dtype) for x, y in zip(a, b, strict=True))


def adds_up(result: Result, dtype: torch.dtype) -> bool:
    before, attention, mlp, after = result["states"][:4]
    return before.shape == attention.shape == mlp.shape and close(before + attention + mlp, after, dtype)
