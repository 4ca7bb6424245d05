"""ShareGPT: `{"conversations": [{"from": "human", "value": "…"}, …]}`."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planlens.episodes.episode import SETUP, Episode
from planlens.episodes.readers.chat import build
from planlens.errors import PlanlensError

_CANNED = re.compile(r"(ok|okay|understood|got it)([.!,]\s*I('ll| will) follow\b[^\n]*|[.!]?)", re.IGNORECASE)


def read(record: Any, default_id: str) -> list[Episode]:
    if isinstance(record, list) and record and isinstance(record[0], Mapping) and "from" in record[0]:
        record = {"conversations": record}
    if not isinstance(record, Mapping) or "conversations" not in record:
        return []
    turns = record["conversations"]
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise PlanlensError('"conversations" must be a list of {"from": …, "value": …} objects')
    if isinstance(record.get("tools"), str) and record["tools"]:
        try:
            record = {**record, "tools": json.loads(record["tools"])}
        except ValueError:
            raise PlanlensError('"tools" is text that is not JSON: give a list of tools') from None
    names = {"from": "role", "value": "content"}
    raw = [{names.get(key, key): value for key, value in turn.items()} for turn in turns]
    episode = build(record, raw, default_id, "sharegpt")

    # Turns left out of the training loss, before the first one that is in it, are demonstrations.
    messages, shift = list(episode.messages), len(episode.messages) - len(turns)
    trained = [i + shift for i, turn in enumerate(turns) if turn.get("loss") is True]
    for step, index in enumerate(episode.steps):
        shown = bool(trained) and index < trained[0] and turns[index - shift].get("loss") is False
        if shown or (step == 0 and _CANNED.fullmatch(messages[index].content.strip())):
            messages[index] = replace(messages[index], tags=(*messages[index].tags, SETUP))
    return [episode.with_messages(messages)]
