"""Getting the most from a CPU, for the length of one call."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SCORES = 300_000  # attention scores that fit a core's cache


@contextlib.contextmanager
def tuned_cpu() -> Iterator[None]:
    """Use no more threads than there are cores for us, and the faster matrix library."""
    threads = torch.get_num_threads()
    usable = threads if "OMP_NUM_THREADS" in os.environ else min(threads, usable_cores())
    if usable != threads:
        torch.set_num_threads(usable)
    try:
        with _OneDnn() if _prefers_onednn() else contextlib.nullcontext():
            yield
    finally:
        if usable != threads:
            torch.set_num_threads(threads)


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """PyTorch counts the host's cores, which in a container or a Slurm job may be far more than ours."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = quota_file.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


@functools.cache
def _prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, and oneDNN does not.

    Chosen by processor and not by timing, so that the same machine always rounds the same way.
    """
    try:
        amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return amd and wide and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OneDnn(TorchFunctionMode):
    """Sends linear layers, and the two products inside masked attention, through oneDNN."""

    _mask: Any = None  # the last one seen, which every layer of a pass shares

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and len(args) == 3 and not kwargs:
            x, weight, bias = args
            plain = type(weight) is torch.nn.Parameter and x.dtype == weight.dtype == torch.float32
            if plain and x.is_cpu and weight.is_cpu and x.numel():
                return _product(x.contiguous(), weight, bias)
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3 and _suits(*args, **kwargs):
            return self._attention(kwargs["attn_mask"], kwargs.get("scale"), *args)
        return func(*args, **kwargs)

    def _attention(self, mask: Any, scale: float | None, query: Any, key: Any, value: Any) -> Any:
        """A block of queries at a time, over only the keys that some of them see."""
        if mask is not self._mask:
            self._mask, self._blocks = mask, []
            for places in torch.arange(mask.shape[2]).tensor_split(math.ceil(mask[0, 0].numel() / _SCORES)):
                part = mask[0, 0, places]
                seen = torch.nonzero(part.amax(0) > torch.finfo(mask.dtype).min)[:, 0]
                self._blocks.append((slice(int(places[0]), int(places[-1]) + 1), seen, part[:, seen]))
        query = query[0] * (query.shape[-1] ** -0.5 if scale is None else scale)
        output = query.new_empty(query.shape[1], len(query), value.shape[-1])
        for rows, seen, bias in self._blocks:
            keys, values = key[0].index_select(1, seen), value[0].index_select(1, seen)
            for head in range(len(query)):
                scores = _product(query[head, rows].contiguous(), keys[head]).add_(bias)
                output[rows, head] = _product(scores.softmax(-1), values[head].T)
        return output.transpose(0, 1)[None]


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> bool:
    """One sequence in float32 under one additive mask, of a size at which this beats the fused kernel."""
    if attn_mask is None or query.dim() != 4 or any(value for name, value in options.items() if name != "scale"):
        return False
    plain = query.is_cpu and query.dtype == attn_mask.dtype == torch.float32 and query.shape[:2] == key.shape[:2]
    sized = len(query) == 1 and query.shape[2] >= 64 and key.shape[2] <= _SCORES // 64
    return plain and sized and attn_mask.shape == (1, 1, query.shape[2], key.shape[2])
