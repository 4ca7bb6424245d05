"""Our own format, and plain lists of chat messages."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planlens.episodes.episode import Episode, Message
from planlens.errors import PlanlensError

FORMAT_VERSION = 1
_STRUCTURE = {"id", "messages", "conversations", "system", "meta", "tools", "plan_source", "planlens_format"}


def read(record: Any, default_id: str) -> list[Episode]:
    if isinstance(record, list | tuple) and record and is_message(record[0]):
        return [Episode(default_id, tuple(record), format="messages")]
    if not isinstance(record, Mapping) or "messages" not in record:
        return []
    if str(record.get("planlens_format") or FORMAT_VERSION) != str(FORMAT_VERSION):
        raise PlanlensError(f"it is in episode format {record['planlens_format']}: upgrade planlens to read it")
    return [build(record, record["messages"], default_id, "planlens")]


def is_message(value: Any) -> bool:
    return isinstance(value, Message) or (isinstance(value, Mapping) and "role" in value)


def build(record: Mapping[str, Any], messages: Any, default_id: str, format: str) -> Episode:
    """An episode from its messages and the record around them. Keys we do not know become `meta`."""
    system, tools, meta = record.get("system"), record.get("tools") or (), record.get("meta") or {}
    if system and isinstance(messages, list):
        messages = [{"role": "system", "content": system}, *messages]
    others = {key: value for key, value in record.items() if key not in _STRUCTURE}
    episode = Episode(
        id=default_id if record.get("id") in (None, "") else record["id"],
        messages=messages,
        meta=others | (dict(meta) if isinstance(meta, Mapping) else {"meta": meta}),
        tools=tools,
        format=format,
        plan_source=str(record["plan_source"]) if record.get("plan_source") else None,
    )
    # Other tools' "task" often names a whole benchmark, and must not make every episode one task.
    if (
        "task" in others
        and episode.meta["task"] is others["task"]
        and not any(str(others["task"]) in m.content for m in episode.messages)
    ):
        return replace(episode, meta={"task_name" if key == "task" else key: v for key, v in episode.meta.items()})
    return episode
