"""What an episode asks of a model, and the loop that answers many episodes' calls in batches.

An episode is a generator: it yields a call, and is sent the answer or thrown the fault.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from planlens.episodes.episode import Episode, Message
from planlens.layers import Layer
from planlens.models.decoding import Decoding
from planlens.prompts.template import Style

Result = TypeVar("Result")


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    style: Style = field(default_factory=Style)
    edits: tuple[Any, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Call:
    chat: Chat
    is_step: bool = False  # steps wait for the other calls, so that a batch takes its step together

    @property
    def batch(self) -> Hashable:
        """Equal for the calls that one request can answer."""
        return type(self).__name__


@dataclass(frozen=True, kw_only=True)
class Write(Call):
    decoding: Decoding
    seed: int
    example: str = ""  # how a dry run ends its reply

    @property
    def batch(self) -> Hashable:
        return self.decoding


@dataclass(frozen=True, kw_only=True)
class Choose(Call):
    choices: tuple[str, ...]
    temperature: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Read(Call):
    site: str
    layer: Layer

    @property
    def batch(self) -> Hashable:
        return self.site, self.layer


@dataclass(frozen=True, kw_only=True)
class Score(Call):
    reply: Message


@dataclass(frozen=True, eq=False)
class Answer:
    prompt_tokens: float  # NaN where an endpoint does not say
    new_tokens: float = 0
    text: str = ""
    finished: bool = True
    state: np.ndarray | None = None
    logprob: float = np.nan


class Fault(Exception):
    """One call failed, and the others go on."""

    outcome = "model_error"


class ContextFull(Fault):
    outcome = "context_full"


class Server(ABC):
    """Answers calls with one model."""

    has_states = True  # and log-probabilities

    @abstractmethod
    def answer(self, calls: Sequence[Any]) -> Sequence[Answer | Fault]:
        """The calls are of one batch."""

    @abstractmethod
    def count(self, chat: Chat) -> int:
        """The tokens of the prompt."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]: ...

    def style(self, episode: Episode) -> Style:
        return Style()

    def end_step(self) -> None:  # noqa: B027
        """Every episode under way has taken a step."""


Player = Generator[Call, Answer, Result]


def drive(players: Iterable[Player[Result]], server: Server, batch_size: int) -> Iterator[Result]:
    """Run `batch_size` players at a time, and give their results as they end."""
    waiting: dict[Player[Result], Call] = {}
    coming = iter(players)

    def advance(player: Player[Result], answer: Any) -> Iterator[Result]:
        try:
            waiting[player] = player.throw(answer) if isinstance(answer, Fault) else player.send(answer)
        except StopIteration as end:
            waiting.pop(player, None)
            yield end.value

    try:
        while True:
            while len(waiting) < batch_size and (player := next(coming, None)):
                yield from advance(player, None)
            if not waiting:
                return
            stepping = all(call.is_step for call in waiting.values())
            batches: dict[Hashable, list[Player[Result]]] = {}
            for player, call in waiting.items():
                if stepping or not call.is_step:
                    batches.setdefault(call.batch, []).append(player)
            for batch in batches.values():
                for player, answer in zip(batch, server.answer([waiting[p] for p in batch]), strict=True):
                    yield from advance(player, answer)
            if stepping:
                server.end_step()
    finally:
        for player in waiting:
            player.close()
