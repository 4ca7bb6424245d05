"""LangChain's messages from `dumpd`, `messages_to_dict` or `model_dump`, and LangGraph's states and updates."""

from collections.abc import Mapping
from typing import Any

from planlens.episodes.episode import Episode
from planlens.episodes.readers.blocks import is_langchain
from planlens.episodes.readers.chat import build, split


def recognises(record: Any) -> bool:
    return any(map(is_langchain, _split(record)[1] or []))


def read(record: Any, default_id: str) -> list[Episode]:
    fields, turns = _split(record)
    return [build(fields, turns, default_id, "langchain", _converted)] if turns else []


def _split(record: Any) -> tuple[dict[str, Any], list[Any] | None]:
    """A stream of updates is a list of `{node: {"messages": […]}}`."""
    fields, turns = split(record)
    if (
        turns is None
        and isinstance(record, list)
        and all(isinstance(item, Mapping) and len(item) == 1 for item in record)
    ):
        updates = [split(update)[1] for item in record for update in item.values()]
        if any("tools" in item for item in record) and all(updates):
            return {}, [turn for update in updates for turn in update or []]
    return fields, turns


def _converted(raw: Any) -> Any:
    if not is_langchain(raw):
        return {"role": raw[0], "content": raw[1]} if isinstance(raw, list) and len(raw) == 2 else raw
    data = raw.get("kwargs") or raw.get("data") or raw
    kind = (
        str(raw["id"][-1] if raw.get("lc") else raw["type"])
        .strip()
        .lower()
        .removesuffix("chunk")
        .removesuffix("message")
    )
    more = data.get("additional_kwargs") or {}
    calls = [
        *(data.get("tool_calls") or []),
        *(call for call in data.get("invalid_tool_calls") or [] if call.get("name")),
    ]
    return {
        "role": data.get("role") if kind == "chat" else kind,
        "content": data.get("content"),
        "tool_calls": calls or more.get("tool_calls"),
        "function_call": more.get("function_call"),
        "reasoning": more.get("reasoning_content") or more.get("reasoning"),
        "refusal": more.get("refusal"),
        "tool_call_id": data.get("tool_call_id"),
        "name": data.get("name"),
    }
