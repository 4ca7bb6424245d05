"""The prompts of many steps, as a table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from planlens.prompts.step import StepPrompt
from planlens.storage.activations import chosen_rows


@dataclass(frozen=True)
class Entry:
    """An episode's place in the input, with its fields and its notes, or else the reason that it was left out."""

    id: str
    index: int  # −1 for a record that could not be read
    fields: Mapping[str, Any] | None = None
    notes: Sequence[str] = ()
    reason: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class StepPrompts:
    """What `step_prompts` gives: a `StepPrompt` for each episode, step and condition. `prompts[i]` is row i."""

    _prompts: Sequence[StepPrompt]
    _entries: Sequence[Entry]
    provenance: dict[str, Any]

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[StepPrompt]:
        return iter(self._prompts)

    def __getitem__(self, row: int) -> StepPrompt:
        return self._prompts[row]

    def __repr__(self) -> str:
        conditions = ", ".join(self.rows["condition"].unique())
        return f"StepPrompts({len(self)} rows of {len(self.episodes)} episodes; {conditions})"

    @cached_property
    def rows(self) -> pd.DataFrame:
        """`episode`, `step`, `offset`, `condition` and `tokens`, then more columns and the episode's fields.

        `changed` says whether the condition changed any token, and `text` is what the step's prompt adds.
        """
        return rows_of(self._prompts)

    @property
    def episodes(self) -> pd.DataFrame:
        """A line for each episode: its fields, the plan that was taken, and what conditions recorded."""
        present = {prompt.labels["episode"] for prompt in self}
        return pd.DataFrame([{"episode": e.id, **e.fields} for e in self._entries if e.fields and e.id in present])

    @property
    def skipped(self) -> pd.DataFrame:
        """The episodes that were left out, each with the reason."""
        return pd.DataFrame([(e.id, e.reason) for e in self._entries if e.reason], columns=["episode", "reason"])

    @property
    def notes(self) -> list[str]:
        """What a reader of any number from these prompts should know."""
        by_reason: dict[str, list[str]] = {}
        for entry in self._entries:
            if entry.reason and entry.index >= 0:  # the reader has already warned of the others
                by_reason.setdefault(entry.reason, []).append(entry.id)
        left_out = [f"left out {_name_some(ids)}: {reason}" for reason, ids in by_reason.items()]
        return left_out + collect_notes([vars(entry) for entry in self._entries if entry.fields])

    def prompt_text(self, row: int) -> str:
        """Exactly what the model reads for a row."""
        return self[row].text

    def reply_text(self, row: int) -> str:
        """Exactly what is scored after it: the recorded turn as the chat template writes it."""
        return self[row].reply_text

    def select(self, where: Any = None, **equal: Any) -> "StepPrompts":
        """Some rows, chosen as in `Activations.select`: `select("offset >= 1", condition="strip")`."""
        kept = np.flatnonzero(chosen_rows(self.rows, where, equal)).tolist()
        return replace(self, _prompts=[self._prompts[row] for row in kept])

    def by_episode(self) -> dict[str, list[StepPrompt]]:
        """Each episode's rows, by its id."""
        found: dict[str, list[StepPrompt]] = {}
        for prompt in self:
            found.setdefault(prompt.labels["episode"], []).append(prompt)
        return found

    def by_step(self) -> list[dict[str, StepPrompt]]:
        """Each step's rows, by condition."""
        found: dict[tuple[str, int], dict[str, StepPrompt]] = {}
        for prompt in self:
            labels = prompt.labels
            found.setdefault((labels["episode"], labels["step"]), {})[labels["condition"]] = prompt
        return list(found.values())


def rows_of(prompts: Sequence[StepPrompt]) -> pd.DataFrame:
    first = ("episode", "step", "offset", "condition", "row")
    return pd.DataFrame(
        {key: p.labels[key] for key in first if key in p.labels} | {"tokens": len(p._ids)} | p.labels for p in prompts
    )


def collect_notes(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each note once, with the episodes that it is about. An entry has an episode's `id`, `notes` and `fields`."""
    about: dict[str, list[str]] = {}
    for entry in entries:
        for note in entry["notes"]:
            about.setdefault(note, []).append(entry["id"])
    notes = [f"{note} ({_name_some(ids)})" for note, ids in about.items()]
    donors = Counter(entry["fields"]["swap_donor"] for entry in entries if "swap_donor" in entry["fields"])
    for donor, count in donors.most_common(1):
        if count >= max(5, donors.total() / 3):
            notes.append(
                f"{count} of {donors.total()} episodes swap in the plan of {donor}, which is nearest in length to them "
                "all: swap's intervals leave out how much depends on that one plan"
            )
    return notes


def _name_some(ids: list[str]) -> str:
    if len(ids) == 1:
        return f"episode {ids[0]}"
    return f"{len(ids)} episodes: {', '.join(ids[:3])}" + (", …" if len(ids) > 3 else "")
