"""Which steps of an episode are wanted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from planlens.errors import PlanlensError

Steps = str | int | slice | Iterable[int] | None

_NUMBER = r"(-?\d+)?"
_SLICE = re.compile(rf"{_NUMBER}:{_NUMBER}(?::([1-9]\d*)?)?")
_NEAR_PLAN = re.compile(r"near-plan(?::([1-9]\d*))?")
_NEAR = 5  # steps on each side of the plan, unless another number is given


@dataclass(frozen=True)
class Selection:
    """The steps that are in any of the `slices`, or at most `near_plan` steps from the plan."""

    slices: tuple[slice, ...] = ()
    near_plan: int | None = None

    @classmethod
    def parse(cls, steps: Steps) -> "Selection":
        if steps is None:
            return cls((slice(None),))
        if isinstance(steps, str):
            items: list[object] = [item.strip() for item in steps.split(",")]
        else:
            items = list(steps) if isinstance(steps, Iterable) else [steps]
        slices = []
        near_plan = None
        for item in items:
            if isinstance(item, str) and (match := _NEAR_PLAN.fullmatch(item)):
                near_plan = int(match[1] or _NEAR)
            else:
                slices.append(_slice(item))
        return cls(tuple(slices), near_plan)

    def among(self, offsets: Sequence[float]) -> list[int]:
        """The chosen steps, in order, of an episode whose steps have these offsets from the plan."""
        chosen = {step for part in self.slices for step in range(len(offsets))[part]}
        if self.near_plan is not None:
            chosen |= {step for step, offset in enumerate(offsets) if abs(offset) <= self.near_plan}
        return sorted(chosen)


def _slice(item: object) -> slice:
    if isinstance(item, slice):
        return item
    if isinstance(item, str) and (match := _SLICE.fullmatch(item)):
        return slice(*(None if number is None else int(number) for number in match.groups()))
    if isinstance(item, Integral) or (isinstance(item, str) and re.fullmatch(r"-?\d+", item)):
        return slice(int(item), int(item) + 1 or None)
    raise PlanlensError(
        f"cannot choose the steps {item!r}: give a number from 0, a range such as 10:50, ::5 for every fifth step, "
        "near-plan:3, or several of those with commas"
    )
