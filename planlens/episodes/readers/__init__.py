"""One reader for each format. A reader gives the episodes in one record: none, if the format is not its own."""

from collections.abc import Callable
from typing import Any

from planlens.episodes.episode import Episode
from planlens.episodes.readers import chat, react, sharegpt

READERS: list[Callable[[Any, str], list[Episode]]] = [sharegpt.read, chat.read, react.read]
