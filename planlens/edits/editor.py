"""Checking edits against a model, and tying them to the tokens of each prompt."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planlens.edits import directions
from planlens.edits.kinds import Ablate, Add, At, Edit, Hide, Patch, Project
from planlens.errors import PlanlensError
from planlens.layers import pick_layers
from planlens.models.base import Model
from planlens.prompts.marks import Change, Mark
from planlens.prompts.tree import Prompt
from planlens.storage.activations import Activations

FindSpan = Callable[[str], np.ndarray]


@dataclass(frozen=True)
class Target:
    """A prompt of `length` tokens, which new ones may follow. It is number `index` of `count`."""

    length: int
    index: int = 0
    count: int = 1
    step: tuple[str, int] | None = None  # its episode and step
    find_span: FindSpan | None = None


class Editor:
    def __init__(self, model: Model, edits: Any) -> None:
        self._model = model
        self._edits: list[Edit] = [] if edits is None else list(edits) if isinstance(edits, Iterable) else [edits]
        self._changes = [self._resolved(edit) for edit in self._edits]
        self._sources = {id(edit): _Sources(edit) for edit in self._edits if isinstance(edit, Patch)}
        self._unused = set(range(len(self._edits)))

    def describe(self) -> list[str]:
        """For a provenance."""
        return [
            f"{type(edit).__name__} at {edit.at}: {', '.join(f'{c.tap} {c.key:x}' for c in changes)}"
            for edit, changes in zip(self._edits, self._changes, strict=True)
        ]

    def marked(self, prompt: Prompt, target: Target, generating: bool = False) -> Prompt:
        marks: list[Mark] = []
        for number, (edit, changes) in enumerate(zip(self._edits, self._changes, strict=True)):
            rows: Any = 0
            positions, new = positions_of("last" if edit.at is None else edit.at, target, len(prompt.ids))
            if isinstance(edit, Hide):
                span = positions_of(edit.span, target, len(prompt.ids))[0]
                changes = [Change("hide", span)]
                positions = np.setdiff1d(positions[positions > span.min(initial=2**31)], span)
            elif isinstance(edit, Patch):
                positions, rows = self._sources[id(edit)].for_prompt(target, positions)
            if len(positions) or (new and generating):
                self._unused.discard(number)
                marks += [Mark(change, positions, rows, new) for change in changes]
        return replace(prompt, marks=tuple(marks)) if marks else prompt

    def check_used(self) -> None:
        """An edit that touched no token would pass for one with no effect."""
        for edit in (self._edits[number] for number in sorted(self._unused)):
            where = f"span={edit.span!r}, at={edit.at!r}" if isinstance(edit, Hide) else f"at={edit.at!r}"
            raise PlanlensError(
                f"{type(edit).__name__}({where}) touches no token of these prompts: check where it acts"
            )

    def _resolved(self, edit: Any) -> list[Change]:
        if not isinstance(edit, Edit):
            raise PlanlensError(f"an edit is an Add, a Project, an Ablate, a Patch or a Hide, not {edit!r:.60}")
        if isinstance(edit, Add):
            return self._additions(edit)
        if isinstance(edit, Project):
            site, vectors = directions.vectors_of(self._model, edit.direction, edit.layers)
            return [Change("project", directions.unit(v)[None], (site, layer)) for layer, v in vectors.items()]
        if isinstance(edit, Ablate) and edit.mean is None:
            chosen = directions.heads_by_layer(self._model, edit.heads)
            return [Change("replace", np.zeros((1, 1)), ("heads", layer), mask) for layer, mask in chosen.items()]
        if isinstance(edit, Ablate):
            changes = self._replacements(edit.mean, None, edit.heads)
            return [replace(change, values=change.values.mean(axis=0, keepdims=True)) for change in changes]
        return self._replacements(edit.states, edit.layers, edit.heads) if isinstance(edit, Patch) else []

    def _additions(self, edit: Add) -> list[Change]:
        if not np.isfinite(edit.strength):
            raise PlanlensError(f"the strength must be a finite number, not {edit.strength}")
        if edit.heads is None:
            site, vectors = directions.vectors_of(self._model, edit.direction, edit.layers)
        else:
            layer = 0 if edit.layers is None and isinstance(edit.direction, np.ndarray | list) else edit.layers
            vector = directions.residual_vector(self._model, edit.direction, layer)[1]
            site, vectors = "attn_out", directions.HeadSpace(self._model, edit.heads).share_of(vector)
        if edit.relative and site != "resid":
            raise PlanlensError("a relative strength is for the residual stream itself: scale the direction instead")
        return [
            Change("add_relative", edit.strength * directions.unit(vector)[None], (site, layer))
            if edit.relative
            else Change("add", edit.strength * vector[None], (site, layer))
            for layer, vector in vectors.items()
        ]

    def _replacements(self, states: Any, layers: Any, heads: Any) -> list[Change]:
        if not isinstance(states, Activations) or (heads is not None and states.site != "heads"):
            raise PlanlensError(
                f"this needs states from capture{'' if heads is None else ', with site=heads'}, not {states!r:.80}"
            )
        directions.check_source(self._model, states.provenance, "each state")
        directions.check_width(self._model, states.site, states.values[0, 0].size, "each state")
        masks = {} if heads is None else directions.heads_by_layer(self._model, heads)
        picked = directions.block_layers(self._model, states.site, pick_layers(list(masks) or layers, states.layers))
        return [
            Change("replace", states.at(x).reshape(len(states), -1), (states.site, x), masks.get(x)) for x in picked
        ]


class _Sources:
    """Which rows of a patch's states belong to which prompt."""

    def __init__(self, patch: Patch) -> None:
        self._rows, self._by_token = patch.states.rows, {"position", "tokens"} <= {*patch.states.rows}
        self._by_step = {"episode", "step"} <= {*self._rows}
        keys = ["episode", "step"] if self._by_step else "row" if "row" in self._rows else self._rows.index
        self._groups = self._rows.groupby(keys, sort=False).indices
        self._in_order = sorted(self._groups.values(), key=lambda rows: rows[0])
        if self._by_token and patch.at is not None:
            raise PlanlensError("states read for each token go to their own tokens: select some, and leave out at")
        if not self._by_token and len(self._groups) < len(self._rows):
            raise PlanlensError("several of these states belong to one prompt: select one for each")
        if patch.at is None and patch.states.provenance.get("read", "last") not in ("last", "tokens"):
            raise PlanlensError("these states are means over several tokens: say with at where to put them")

    def for_prompt(self, target: Target, positions: np.ndarray) -> tuple[np.ndarray, Any]:
        if len(self._groups) == 1:
            rows = self._in_order[0]
        elif self._by_step and target.step is not None:
            if target.step not in self._groups:
                raise PlanlensError(f"the patch has no state for step {target.step[1]} of episode {target.step[0]!r}")
            rows = self._groups[target.step]
        elif len(self._groups) == target.count:
            rows = self._in_order[target.index]
        else:
            raise PlanlensError(f"the patch has states for {len(self._groups)} prompts, and there are {target.count}")
        if not self._by_token:
            return positions, int(rows[0])
        back = (self._rows["tokens"] - self._rows["position"]).to_numpy()[rows]
        if back.max() > target.length:
            raise PlanlensError(
                f"the patch reaches {back.max()} tokens back, and the prompt has {target.length}: select fewer"
            )
        return target.length - back, rows


def positions_of(at: At, target: Target, total: int) -> tuple[np.ndarray, bool]:
    """The positions meant among `total` tokens, and whether tokens generated after them are meant too."""
    length = target.length
    named = {"all": slice(None), "prompt": slice(length), "last": slice(-1, length), "onward": slice(-1, None)}
    if isinstance(at, str) and at.startswith("span:"):
        if target.find_span is None:
            raise PlanlensError(f"{at} needs an episode or a list of messages: in bare text, give positions")
        return target.find_span(at.removeprefix("span:")), False
    where: Any = (named | {"new": slice(length, None)}).get(at) if isinstance(at, str) else at
    if isinstance(where, slice) and where.step is None:
        _check_range([end for end in (where.start, where.stop) if end is not None], length, length)
        start, stop, _ = where.indices(length)
        return np.arange(start, total if where.stop is None else stop), where.stop is None
    numbers = np.atleast_1d(where)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise PlanlensError(f"cannot edit at {at!r}: use all, prompt, last, new, onward, span:TAG or positions")
    _check_range(numbers.tolist(), length, length - 1)
    return np.unique(numbers % length), False


def _check_range(positions: Sequence[int], length: int, highest: int) -> None:
    for position in positions:
        if not -length <= position <= highest:
            raise PlanlensError(
                f"there is no position {position} in a prompt of {length} tokens: use 0 to {length - 1}"
            )
