"""Making edits inside a pass. It is sent to the NDIF server, under the same rules as `kernel`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

    from planlens.models.engine.types import Batch, Edit, Output, Step, Stream, Tap


def at_stop(step: Step, stop: Tap, value: Stream) -> tuple[Stream, Stream | None]:
    """What to read at a stop, and what the model is to go on with: None if that is `value` unchanged."""
    if stop in step["restore"]:
        return value, step["restore"][stop].view(value.shape)
    new = edited(value, [edit for edit in step["edits"] if edit["stop"] == stop])
    return value if new is None else new, new


def edited(value: Stream, edits: list[Edit]) -> Stream | None:
    """A copy with the edits made in order, or None if there are none."""
    if not edits:
        return None
    flat = value.flatten(2).clone()
    for edit in edits:
        old = flat[edit["where"]].float()
        given = edit["values"][edit["rows"]].to(flat.device)
        if edit["kind"] == "add":
            new = old + given
        elif edit["kind"] == "add_relative":
            new = old + given * old.norm(dim=-1, keepdim=True)
        elif edit["kind"] == "project":
            new = old - given * (old * given).sum(-1, keepdim=True)
        else:
            new = given if edit["heads"] is None else torch.where(of_heads(edit["heads"], old), given, old)
        flat[edit["where"]] = new.to(flat.dtype)
    return flat.view(value.shape)


def of_heads(chosen: Bool[Tensor, "head"], rows: Float[Tensor, "token width"]) -> Bool[Tensor, "width"]:
    return chosen.repeat_interleave(rows.shape[-1] // len(chosen)).to(rows.device)


def decoding_edits(batch: Batch, stop: Tap, written: int, width: int) -> list[Edit]:
    """A generation's edits at a stop, for the pass over its last `width` positions after `written` new tokens."""
    edits: list[Edit] = []
    for edit in batch["edits"]:
        if edit["stop"] == stop:
            generated = edit["new"][:, None].expand(-1, written)
            rows = torch.cat([edit["rows"], generated], 1)[:, -width:]
            edits.append({**edit, "where": torch.nonzero(rows >= 0, as_tuple=True), "rows": rows[rows >= 0]})
    return edits


def primary(output: Output) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def with_primary(output: Output, value: Tensor) -> Output:
    return (value, *output[1:]) if isinstance(output, tuple | list) else value
