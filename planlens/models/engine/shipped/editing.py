"""Making edits inside a pass. It is sent to the NDIF server, under the same rules as `kernel`."""

from __future__ import annotations

from typing import Any

import torch


def at_stop(step: dict[str, Any], stop: Any, value: Any) -> tuple[Any, Any]:
    """What to read at a stop, and what the model is to go on with: None if that is `value` unchanged."""
    if stop in step["restore"]:
        return value, step["restore"][stop].view(value.shape)
    new = edited(value, [edit for edit in step["edits"] if edit["stop"] == stop])
    return value if new is None else new, new


def edited(value: Any, edits: list[dict[str, Any]]) -> Any:
    """A copy of `[batch, position, ...]` with the edits made in order, or None if there are none."""
    if not edits:
        return None
    flat = value.flatten(2).clone()
    for edit in edits:
        old, given = flat[edit["where"]].float(), edit["values"][edit["rows"]].to(flat.device)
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


def of_heads(chosen: Any, rows: Any) -> Any:
    return chosen.repeat_interleave(rows.shape[-1] // len(chosen)).to(rows.device)


def decoding_edits(batch: dict[str, Any], stop: Any, written: int, width: int) -> list[dict[str, Any]]:
    """A generation's edits at a stop, for the pass over its last `width` positions after `written` new tokens."""
    edits = []
    for edit in batch["edits"]:
        if edit["stop"] == stop:
            rows = torch.cat([edit["rows"], edit["new"][:, None].expand(-1, written)], 1)[:, -width:]
            edits.append({**edit, "where": torch.nonzero(rows >= 0, as_tuple=True), "rows": rows[rows >= 0]})
    return edits


def primary(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_primary(output: Any, value: Any) -> Any:
    return (value, *output[1:]) if isinstance(output, tuple | list) else value
