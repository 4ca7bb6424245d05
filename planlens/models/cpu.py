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


@contextlib.contextmanager
def tuned_cpu() -> Iterator[None]:
    """Use no more threads than there are cores for us, and the faster matrix library."""
    threads = torch.get_num_threads()
    usable = threads if "OMP_NUM_THREADS" in os.environ else min(threads, usable_cores())
    if usable != threads:
        torch.set_num_threads(usable)
    try:
        with _OneDnnLinear() if _prefers_onednn() else contextlib.nullcontext():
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


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3 and not kwargs:
            x, weight, bias = args
            plain = type(weight) is torch.nn.Parameter and x.dtype == weight.dtype == torch.float32
            if plain and x.is_cpu and weight.is_cpu and x.numel():
                return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))
