"""What an episode asks of a model, and the loop that answers many episodes' calls in batches.

An episode is a generator: it yields a call, and is sent the answer or thrown the fault.
"""

import json
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from planlens.edits.kinds import Edit
from planlens.episodes.calls import Call as ToolCall
from planlens.episodes.written_calls import as_text
from planlens.errors import PlanlensError
from planlens.layers import Layer
from planlens.models.sampling import Decoding
from planlens.prompts.chat import Chat
from planlens.prompts.step import StepPrompt
from planlens.prompts.template import Template

Result = TypeVar("Result")


@dataclass(frozen=True)
class Listen:
    """Keep the mean state of the reply's last `window` tokens, or with 0 of all of them."""

    site: str
    layer: Layer
    window: int

    @property
    def read(self) -> str:
        return f"reply:{self.window}" if self.window else "reply"

    def mean(self, states: np.ndarray) -> np.ndarray | None:
        return states[-self.window :].mean(axis=0) if len(states) else None


@dataclass(frozen=True, kw_only=True)
class Call:
    chat: Chat
    edits: tuple[Edit, ...] = ()
    is_step: bool = False  # steps wait for the other calls, so that a batch takes its step together
    listen: Listen | None = None
    helper: "Server | None" = None  # a monitor's model: whatever goes wrong there is this call's fault alone

    @property
    def batch(self) -> Hashable:
        """Equal for the calls that one request can answer."""
        return type(self).__name__, self.listen


@dataclass(frozen=True, kw_only=True)
class Write(Call):
    decoding: Decoding
    seed: int
    thinking_tokens: int = 0  # for a thought before the reply, beside `max_new_tokens`
    example: str = ""  # how a dry run ends its reply
    prefill: str = ""  # the reply's start, for a loaded model
    schema: str = ""  # for an endpoint: the JSON schema that the reply must follow

    @property
    def batch(self) -> Hashable:
        return self.decoding, self.listen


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
    step: StepPrompt  # as recorded: its action is scored after the chat


@dataclass(frozen=True, eq=False)
class Answer:
    prompt_tokens: float  # NaN where an endpoint does not say
    new_tokens: float = 0
    text: str = ""
    finished: bool = True
    state: np.ndarray | None = None
    logprob: float = np.nan
    edited: bool = False  # whether an edit touched any token
    seconds: float = 0.0  # its share of its batch's time
    thought_tokens: float = 0  # among the new ones
    thought_cut: bool = False  # whether the thought spent its budget
    reasoning: str = ""  # this and the calls are those that an endpoint gives apart from the text
    tool_calls: tuple[ToolCall, ...] = ()
    chances: tuple[float, ...] = ()  # of each of the choices, among them
    alternatives: tuple[tuple[str, dict[str, float]], ...] = ()  # from an endpoint: each token, and its rivals' chances


class Fault(Exception):
    """One call failed, and the others go on."""

    outcome = "model_error"


class ContextFull(Fault):
    outcome = "context_full"


class Server:
    """Answers calls with one model. The defaults are for a server that has no model, and perhaps no tokenizer."""

    has_states = True  # and log-probabilities
    is_seeded = False  # whether a call's seed settles its answer
    template: Template | None = None
    cannot_answer = "this policy asks a model, and has none: make it with get_policy(name, model=…)"
    cannot_count = "a budget or a cap in tokens needs the model's tokenizer: give tokenizer="

    def answer(self, calls: Sequence[Any]) -> Sequence[Answer | Fault]:
        """The calls are of one batch."""
        raise PlanlensError(self.cannot_answer)

    def count(self, chat: Chat) -> int:
        """The tokens of the prompt."""
        if self.template is None:
            raise PlanlensError(self.cannot_count)
        return len(self.units(chat))

    def provenance(self) -> dict[str, Any]:
        return self.template.provenance() if self.template else {}

    def units(self, chat: Chat) -> np.ndarray:
        """The prompt's token ids, or without a tokenizer its bytes."""
        if self.template is not None:
            text = self.template.render(chat if self.has_states else self.template.styled(chat))
            return self.template.encode([text])[0]
        turns = [f"{message.role}: {message.reasoning}{as_text(message)}\n" for message in chat.messages]
        tools = json.dumps(chat.tools) if chat.tools else ""
        return np.frombuffer("".join([tools, *turns]).encode(errors="replace"), np.uint8)

    def end_step(self) -> None:
        """Every episode under way has taken a step."""


Player = Generator[Call, Answer, Result]


class _Unanswered(BaseException):
    """Leaves a function until the model has answered its call. Not an Exception, which the function might catch."""

    def __init__(self, call: Call) -> None:
        self.call = call


class Asker:
    """Lets a plain function ask a model: it is left at a new call, and run again once there is an answer."""

    def __init__(self) -> None:
        self.answers: list[tuple[Call, Answer]] = []

    @property
    def tokens(self) -> float:
        return sum(answer.prompt_tokens + answer.new_tokens for _, answer in self.answers)

    @property
    def seconds(self) -> float:
        return sum(answer.seconds for _, answer in self.answers)

    def ask(self, call: Call) -> Answer:
        for asked, answer in self.answers:
            if asked == call:
                return answer
        raise _Unanswered(call)

    def answered(self, function: Callable[[], Result], name: str) -> Player[Result]:
        while len(self.answers) <= 256:
            try:
                return function()
            except _Unanswered as unanswered:
                call = unanswered.call
            self.answers.append((call, (yield call)))
        raise PlanlensError(
            f"{name} keeps making new calls: it must make the same ones each time that it is run, "
            "so take its randomness from context.seed and context.step"
        )


def drive(
    players: Iterable[Player[Result]],
    server: Server | None,
    batch_size: int,
    on_step: Callable[[float], None] = lambda tokens: None,
) -> Iterator[Result]:
    """Run `batch_size` players at a time, and give their results as they end. `on_step` hears of each step's tokens."""
    waiting: dict[Player[Result], Call] = {}
    coming = iter(players)
    written = _Written(server, seeds=64 * batch_size)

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
                    batches.setdefault((call.helper, call.batch), []).append(player)
            for batch in batches.values():
                for player, answer in zip(batch, written.answers([waiting[p] for p in batch]), strict=True):
                    if stepping and isinstance(answer, Answer):
                        on_step(answer.prompt_tokens + answer.new_tokens)
                    yield from advance(player, answer)
            if stepping and server:
                server.end_step()
    finally:
        for player in waiting:
            player.close()


class _Written:
    """The latest replies. A task's arms make the same calls until their policies part, and one answer serves them."""

    def __init__(self, server: Server | None, seeds: int) -> None:
        self._server = server
        self._seeds = seeds
        self._by_seed: dict[int, list[tuple[Call, Answer | Fault]]] = {}

    def answers(self, calls: list[Any]) -> list[Answer | Fault]:
        is_plain = all(isinstance(call, Write | Choose) and not (call.edits or call.helper) for call in calls)
        if not (is_plain and self._server and self._server.is_seeded):
            return _answers(self._server, calls)
        new = [call for row, call in enumerate(calls) if self._known(call) is None and call not in calls[:row]]
        for call, answer in zip(new, _answers(self._server, new) if new else [], strict=True):
            self._by_seed.setdefault(call.seed, []).append((call, answer))
        answers = [self._known(call) for call in calls]
        for seed in list(self._by_seed)[: -self._seeds]:
            del self._by_seed[seed]
        return answers

    def _known(self, call: Any) -> Any:
        return next((answer for asked, answer in self._by_seed.get(call.seed, ()) if asked == call), None)


def _answers(server: Server | None, calls: list[Call]) -> list[Answer | Fault]:
    helper, start = calls[0].helper, time.perf_counter()
    if helper is None:
        assert server is not None
        answers = server.answer(calls)
    else:
        try:
            answers = helper.answer(calls)
        except Exception as error:
            answers = [Fault(f"{type(error).__name__}: {error}") for _ in calls]
        if helper is not server:
            helper.end_step()
    share = (time.perf_counter() - start) / len(calls)
    return [answer if isinstance(answer, Fault) else replace(answer, seconds=share) for answer in answers]
