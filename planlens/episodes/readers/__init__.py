"""One reader for each format. A reader takes one JSON record, and gives an episode or None."""

from collections.abc import Callable
from typing import Any

from planlens.episodes.episode import Episode
from planlens.episodes.readers import chat, sharegpt

READERS: list[Callable[[Any, str], Episode | None]] = [sharegpt.read, chat.read]
