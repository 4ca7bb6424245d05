"""Episodes from files and from Python values, and back to a file."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from planlens.episodes.decode import json_records, read_text
from planlens.episodes.episode import Episode
from planlens.episodes.plans import mark_plan
from planlens.episodes.readers import READERS
from planlens.episodes.readers.chat import FORMAT_VERSION, is_message
from planlens.errors import PlanlensError, warn
from planlens.files import write_atomically

_FORMATS = 'planlens reads records with "messages" (our format) or "conversations" (ShareGPT), and ReAct text'


class Episodes(list[Episode]):
    """A list that remembers the records left out while reading, so that a report can name them."""

    unreadable: tuple[tuple[str, str], ...] = ()


def read_episodes(source: Any) -> list[Episode]:
    """Episodes from a file, a list of chat messages, or a list of files, episodes or such lists.

    The format is detected from the content. An untagged plan is looked for (see `mark_plan`).
    A malformed episode among good ones is left out with a warning.
    """
    found: list[Episode] = []
    unreadable = list(getattr(source, "unreadable", ()))
    already_reported = len(unreadable)
    for place, default_id, record in _records(source):
        try:
            found += _episodes(record, default_id)
        except PlanlensError as error:
            named = isinstance(record, Mapping) and record.get("id") not in (None, "")
            unreadable.append((str(record["id"]) if named else default_id, f"{place}: {error}"))
    if not found:
        raise PlanlensError(unreadable[0][1] if unreadable else f"there are no episodes here: {_FORMATS}")
    for name, reason in unreadable[already_reported:]:
        warn(f"episode {name!r} was left out: {reason}")
    episodes = Episodes(_with_unique_ids(found))
    episodes.unreadable = tuple(unreadable)
    return episodes


def write_episodes(episodes: Any, path: str | os.PathLike[str]) -> None:
    """Write episodes in our JSON Lines format."""
    records = ({"planlens_format": FORMAT_VERSION} | episode.to_dict() for episode in read_episodes(episodes))
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    write_atomically(Path(path), "".join(lines).encode())


def _is_one_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return is_message(first) or (isinstance(first, Mapping) and "from" in first)


def _records(source: Any) -> Iterator[tuple[str, str, Any]]:
    """Each would-be episode, as (where it is, the id to give it if it has none, the record)."""
    alone = isinstance(source, str | os.PathLike | Mapping | Episode) or _is_one_conversation(source)
    if not alone and not isinstance(source, Iterable):
        raise PlanlensError(f"cannot read episodes from a {type(source).__name__}: give a file or a list")
    for index, item in enumerate([source] if alone else source):
        if isinstance(item, str | os.PathLike):
            yield from _file_records(Path(item))
        else:
            yield f"item {index}", str(index), item


def _file_records(path: Path) -> Iterator[tuple[str, str, Any]]:
    text = read_text(path)
    if text.strip() and text.lstrip()[0] not in "{[":
        yield str(path), path.stem, text
        return
    records = list(json_records(text, path))
    if _is_one_conversation([record for _, record in records]):
        records = [(1, [record for _, record in records])]
    count = 0
    for line, record in records:
        several = isinstance(record, list) and not _is_one_conversation(record)
        for index, item in enumerate(record if several else [record]):
            yield f"{path}, {f'record {index}' if several else f'line {line}'}", f"{path.stem}-{count}", item
            count += 1
    if not count:
        raise PlanlensError(f"{path} holds no episodes: {_FORMATS}")


def _episodes(record: Any, default_id: str) -> list[Episode]:
    if isinstance(record, Episode):
        return [record]  # as it is: one whose plan was taken out must not be given another
    episodes = next(filter(None, (reader(record, default_id) for reader in READERS)), None)
    if episodes is None:
        seen = f"keys {', '.join(map(str, list(record)[:8]))}" if isinstance(record, Mapping) else repr(record)[:40]
        raise PlanlensError(f"unknown format ({seen}): {_FORMATS}")
    for index, episode in enumerate(episodes):
        with contextlib.suppress(PlanlensError):  # an episode needs no plan until it is replayed
            episodes[index] = mark_plan(episode)
    return episodes


def _with_unique_ids(episodes: list[Episode]) -> list[Episode]:
    taken = {episode.id for episode in episodes}
    copies: dict[str, int] = {}
    result, renamed = [], []
    for episode in episodes:
        name = episode.id
        copies[name] = copies.get(name, 0) + 1
        if copies[name] > 1:
            while f"{name}#{copies[name]}" in taken:
                copies[name] += 1
            episode = replace(episode, id=f"{name}#{copies[name]}")
            renamed.append(episode.id)
        result.append(episode)
    if renamed:
        warn(f"{len(renamed)} episodes repeat an earlier id and were renamed, such as {renamed[0]!r}")
    return result
