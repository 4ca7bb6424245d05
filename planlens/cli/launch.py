"""A process's share of a replay, from the variables that torchrun and SLURM set."""

import os
from dataclasses import dataclass
from pathlib import Path

from planlens.errors import PlanlensError


@dataclass(frozen=True)
class Launch:
    """One of `count` processes that were given the same command."""

    number: int
    count: int
    launcher: str
    local_rank: int | None  # under torchrun, its number among the processes of its own machine

    @classmethod
    def of_this_process(cls) -> "Launch | None":
        """None if it is alone. Where each task of an array starts torchrun, every process of every task is a shard."""
        task, tasks = _array_place()
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ or "LOCAL_RANK" in os.environ
        ranks = _number("WORLD_SIZE", 1) if is_torchrun else 1
        if tasks * ranks == 1:
            return None
        if ranks == 1:
            return cls(task, tasks, "a SLURM array", None)
        return cls(task * ranks + _number("RANK"), tasks * ranks, "torchrun", _number("LOCAL_RANK", 0))

    @property
    def shard(self) -> str:
        return f"{self.number}/{self.count}"

    def folders(self, out: Path) -> list[Path]:
        return [out / f"shard-{number}-of-{self.count}" for number in range(self.count)]


def _array_place() -> tuple[int, int]:
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    count = _number("SLURM_ARRAY_TASK_COUNT")
    first = _number("SLURM_ARRAY_TASK_MIN", 0)
    stride = _number("SLURM_ARRAY_TASK_STEP", 1) or 1
    last = _number("SLURM_ARRAY_TASK_MAX", first + (count - 1) * stride)
    ids = range(first, last + 1, stride)
    if len(ids) != count or _number("SLURM_ARRAY_TASK_ID") not in ids:
        raise PlanlensError(
            f"this SLURM array's {count} tasks are not evenly numbered from {first} to {last}, so they do not say "
            "which shard this is: give --shard I/N and a folder for each shard"
        )
    return ids.index(_number("SLURM_ARRAY_TASK_ID")), count


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise PlanlensError(f"cannot take the shard from the environment, where {name} is no number: give --shard I/N")
    return int(text)
