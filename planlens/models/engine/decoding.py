"""What a generation is asked for and gives, and its batches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from planlens.errors import PlanlensError
from planlens.models.engine.jobs import Tap, edit_of, in_order
from planlens.prompts.marks import Change
from planlens.prompts.tree import Prompt

Batch = dict[str, Any]
Decoded = tuple[list[int], Any]  # one row's new ids, and its states or None


@dataclass(frozen=True)
class Decoding:
    """Greedy, or at a temperature from the whole distribution. The text ends with the first match of `until`.

    At `tap`, the state at each new token is kept, but for a last one that never went back into the model.
    """

    max_new_tokens: int
    temperature: float = 0.0
    until: re.Pattern[str] | None = None
    tap: Tap | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not self.temperature >= 0:
            raise PlanlensError("max_new_tokens must be at least 1, and temperature at least 0")

    def cut(self, text: str) -> str:
        match = self.until.search(text) if self.until else None
        return text[: match.end()] if match else text


@dataclass(frozen=True, eq=False)
class Written:
    """One continuation, without its end-of-sequence token. It is not `finished` if the length limit cut it."""

    ids: list[int]
    text: str
    finished: bool
    states: np.ndarray | None = None  # [token, width]

    @classmethod
    def of(cls, ids: list[int], states: Any, decoding: Decoding, eos: Sequence[int], tokenizer: Any) -> "Written":
        ids = ids[: next((i for i, token in enumerate(ids) if token in eos), None)]
        finished = len(ids) < decoding.max_new_tokens
        fed = len(ids) - (not finished)
        for count in range(1, len(ids) + 1):
            if decoding.until and decoding.until.search(tokenizer.decode(ids[:count])):
                ids, finished, fed = ids[:count], True, count - 1
                break
        kept = None if states is None else states[1 : 1 + fed].float().numpy()
        return cls(ids, decoding.cut(tokenizer.decode(ids)), finished, kept)


def like_lengths(prompts: Sequence[Prompt], new: int, tokens: int) -> list[list[int]]:
    """The prompts' indices in groups of at most `tokens`, padding and new tokens included."""
    groups: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids)):
        if not groups or (len(groups[-1]) + 1) * (len(prompts[groups[-1][0]].ids) + new) > tokens:
            groups.append([])
        groups[-1].append(index)
    return groups


def make_batch(prompts: Sequence[Prompt], seeds: Sequence[int], decoding: Decoding, pad: int) -> Batch:
    """The prompts padded on the left, with a uniform draw for each token that they may write."""
    ids = torch.full((len(prompts), max(len(prompt.ids) for prompt in prompts)), pad)
    mask = torch.zeros_like(ids)
    marked: dict[tuple[int, Change], np.ndarray] = {}  # a row of values for each position, and for new tokens
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt.ids) :] = torch.from_numpy(prompt.ids)
        mask[row, -len(prompt.ids) :] = 1
        for order, mark in enumerate(prompt.marks):
            if mark.change.tap is None:
                raise PlanlensError("text cannot be hidden during generation: score continuations with logprobs")
            rows = marked.setdefault((order, mark.change), np.full((len(ids), ids.shape[1] + 1), -1))
            rows[row, mark.positions - len(prompt.ids) - 1] = mark.rows
            rows[row, -1] = np.max(mark.rows) if mark.new else -1
    edits = [edit_of(key[1], marked[key]) for key in sorted(marked, key=lambda key: key[0])]
    draws = np.array([1 - np.random.default_rng(seed).random(decoding.max_new_tokens) for seed in seeds])
    return {
        "ids": ids,
        "mask": mask,
        "draws": torch.from_numpy(draws).float(),
        "temperature": decoding.temperature,
        "edits": [edit | {"rows": edit["rows"][:, :-1], "new": edit["rows"][:, -1]} for edit in edits],
        "tap": decoding.tap,
        "stops": in_order([edit["stop"] for edit in edits] + ([decoding.tap] if decoding.tap else [])),
    }


def rows_of(batch: Batch, rows: slice) -> Batch:
    edits = [edit | {"rows": edit["rows"][rows], "new": edit["new"][rows]} for edit in batch["edits"]]
    return batch | {name: batch[name][rows] for name in ("ids", "mask", "draws")} | {"edits": edits}


def decoded(batch: Batch, ids: torch.Tensor, states: Sequence[torch.Tensor]) -> list[Decoded]:
    """Each row of what `generate` gave. `states` has `[row, width]` for each step."""
    by_row = torch.stack(list(states), 1).cpu() if states else [None] * len(ids)
    return list(zip(ids[:, batch["ids"].shape[1] :].tolist(), by_row, strict=True))
