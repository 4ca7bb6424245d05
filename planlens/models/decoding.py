"""What a generation is asked for and gives, and its batches."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from planlens.errors import PlanlensError
from planlens.prompts.tree import Prompt

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Decoding:
    """Greedy, or at a temperature from the whole distribution. The text ends with the first match of `until`."""

    max_new_tokens: int
    temperature: float = 0.0
    until: re.Pattern[str] | None = None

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

    @classmethod
    def of(cls, ids: list[int], decoding: Decoding, eos: Sequence[int], tokenizer: Any) -> "Written":
        ids = ids[: next((i for i, token in enumerate(ids) if token in eos), None)]
        for count in range(1, len(ids) + 1):
            if decoding.until and decoding.until.search(text := tokenizer.decode(ids[:count])):
                return cls(ids[:count], decoding.cut(text), True)
        return cls(ids, tokenizer.decode(ids), len(ids) < decoding.max_new_tokens)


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
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt.ids) :] = torch.from_numpy(prompt.ids)
        mask[row, -len(prompt.ids) :] = 1
    draws = np.array([1 - np.random.default_rng(seed).random(decoding.max_new_tokens) for seed in seeds])
    return {"ids": ids, "mask": mask, "draws": torch.from_numpy(draws).float()}
