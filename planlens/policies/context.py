"""What a context policy is given, and how one is run."""

import bisect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from more_itertools import split_before

from planlens.edits.kinds import Edit
from planlens.episodes.anatomy import Anatomy, opening_length
from planlens.episodes.message import GUARD, PLAN, RESULT, Message
from planlens.episodes.revisions import plan_in_force, plan_texts
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed
from planlens.layers import Layer
from planlens.models.sampling import Decoding
from planlens.policies.prices import Meter
from planlens.policies.rules import Rules
from planlens.probes.probe import Probe
from planlens.prompts.chat import Chat, Style
from planlens.serving.calls import Asker, Player, Read, Server, Write

PolicyFunction = Callable[[list[Message], "PolicyContext"], Sequence[Message]]

_LEAST_SHOWN = 200  # characters of a result, where no length would keep to the budget
_MOST_A_TOKEN = 32  # characters


@dataclass(frozen=True)
class Budget:
    """The last `size` messages after the opening, or a whole prompt of `size` tokens."""

    size: int
    unit: str

    def __str__(self) -> str:
        return "unlimited" if self is UNLIMITED else f"{self.size} {self.unit}"

    @classmethod
    def of(cls, value: Any) -> "Budget":
        match = re.fullmatch(r"([1-9]\d*)\s*(?:(m|messages?)|(t|tokens?))?", str(value).strip())
        if match is None:
            raise PlanlensError(
                f'cannot read the budget {value!r}: give a number of messages, such as 4, or "500 tokens"'
            )
        return cls(int(match[1]), "tokens" if match[3] else "messages")

    @classmethod
    def each(cls, given: Any) -> list["Budget"]:
        """From one budget, a list, or a text such as `"2,4,8"`."""
        listed = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
        return list(dict.fromkeys(map(cls.of, listed)))


UNLIMITED = Budget(sys.maxsize, "messages")  # the policy `none` has it


@dataclass(frozen=True)
class Arm:
    """One policy at one budget. `threshold` is the gate's and `rate` the timer's."""

    name: str
    policy: PolicyFunction
    budget: Budget
    probe: Probe | None = None
    threshold: float | None = None
    rate: float = 0.0
    rules: Rules = field(default_factory=Rules)


@dataclass(repr=False, eq=False)
class PolicyContext:
    """The second argument of a policy: the `step`, the `budget`, the episode's `seed`, and the methods below.

    `tools` are the tool definitions, and may be set for the step. `memory` is a dictionary that lasts for the episode.
    A policy that calls `gate`, `state` or `write` is left at that call, and is run again once the batch has its
    answers. So change `memory` after those calls.
    """

    server: Server
    arm: Arm
    seed: int
    frame: Chat = field(default_factory=lambda: Chat(()))  # the tools and the style
    step: int = 0
    tools: Sequence[Mapping[str, Any]] = ()
    memory: dict[str, Any] = field(default_factory=dict)
    _history: list[Message] = field(default_factory=list)
    _asker: Asker = field(default_factory=Asker)
    columns: dict[str, Any] = field(default_factory=dict)
    edits: list[Edit] = field(default_factory=list)
    meter: Meter = field(default_factory=Meter)
    writer: Server | None = None  # the policy's own model, if it has one

    @property
    def budget(self) -> Budget:
        return self.arm.budget

    @property
    def rate(self) -> float:
        """The stress test's `rate`. For `timer`, how often the gate beside it brought back an evicted plan."""
        return self.arm.rate

    def count(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None) -> int:
        """The tokens of the prompt that these messages make, with the step's tools or with those given."""
        chat = self._chat(messages)
        return self.server.count(chat if tools is None else replace(chat, tools=tuple(tools)))

    def split(self, history: Sequence[Message]) -> tuple[list[Message], list[Message], list[Message]]:
        """The opening (system prompt and demonstrations), the messages outside the budget, and those inside.

        The latest message always stays, and a tool call goes or stays with its results. If those alone pass a
        budget in tokens, the results lose their middles.
        """
        messages = list(history)
        opening = opening_length(history)
        cut = self.cut(messages, opening)
        recent = messages[cut:]
        if self.budget.unit == "tokens" and self.count(messages[:opening] + recent) > self.budget.size:
            recent = self._shortened(messages[:opening], recent, Anatomy(messages).speakers[cut:])
        return messages[:opening], messages[opening:cut], recent

    def cut(self, history: list[Message], opening: int) -> int:
        """The place of the first message inside the budget, after an `opening` of that many."""
        lowest = max(opening, len(history) - self.budget.size)  # no message has less than a token
        latest = next((i for i in reversed(range(opening, len(history))) if history[i].role != "tool"), opening)
        starts = [i for i in range(lowest, latest) if history[i].role != "tool"] + [latest]
        if self.budget.unit == "messages":
            return starts[0]

        def fits(start: int) -> bool:
            return self.count(history[:opening] + history[start:]) <= self.budget.size

        reach = 1  # from the end, so that no count is of much more than the budget
        while reach < len(starts) and fits(starts[-reach - 1]):
            reach *= 2
        return starts[
            bisect.bisect_left(starts, True, max(0, len(starts) - reach), len(starts) - 1 - reach // 2, key=fits)
        ]

    def _shortened(self, opening: list[Message], latest: list[Message], speakers: list[str]) -> list[Message]:
        """Where the latest turn alone passes the budget, its results lose their middles. A person's words never do."""

        def within(characters: int) -> list[Message]:
            pairs = zip(latest, speakers, strict=True)
            return [shortened(message, characters) if speaker == RESULT else message for message, speaker in pairs]

        def passes(characters: int) -> bool:
            return self.count(opening + within(characters)) > self.budget.size

        if passes(0):
            warn(f"the opening and the latest turn alone pass the budget of {self.budget}, and are sent all the same")
            return within(_LEAST_SHOWN)
        longest = min(max(len(message.content) for message in latest), _MOST_A_TOKEN * self.budget.size)
        return within(bisect.bisect_left(range(longest + 1), True, key=passes) - 1)

    def with_plan(self, kept: Sequence[Any]) -> list[Message]:
        """`kept` with the plan in force back in its place. If any of it was missing, that is a re-injection."""
        result = list(map(Message.from_dict, kept))
        if not self._lacks_plan(result):
            return result
        self.columns["reinjected"] = True
        places = {id(message): i for i, message in enumerate(self._history)}
        wanted = [self._history[index] for index in plan_in_force(self._history)]
        if any(message.texts(PLAN) for message in wanted):
            wanted += [message for message in self._history if GUARD in message.tags]
        for unit in _units(self._history):
            for message in unit if {*map(id, unit)} & {*map(id, wanted)} else ():
                if not any(other is message or (id(other) not in places and other == message) for other in result):
                    # A message that the policy made or changed has no known place, and stays after the plan.
                    earlier = [
                        i + 1 for i, other in enumerate(result) if places.get(id(other), np.inf) < places[id(message)]
                    ]
                    result.insert(max([opening_length(result), *earlier]), message)
        return result

    def gate(self, messages: Sequence[Message]) -> bool:
        """Whether the probe's value at the last token of this prompt is under the threshold."""
        probe, threshold = self.arm.probe, self.arm.threshold
        if probe is None or threshold is None:
            raise PlanlensError(f"the policy {self.arm.name!r} reads a probe: give probe= or --probe")
        value = float(probe.predict(self.state(messages, probe.layer, probe.site).ravel())[0])
        self.columns |= {"gate_value": value, "gate_fired": value < threshold}
        return value < threshold

    def state(self, messages: Sequence[Message], layer: Layer, site: str = "resid") -> np.ndarray:
        """The hidden state at the last token of this prompt."""
        if not self.server.has_states:
            raise PlanlensError("an endpoint gives no hidden states: load the model, or use another policy")
        return np.array(self._asker.ask(Read(chat=self._chat(messages), site=site, layer=layer)).state)

    def write(self, messages: Sequence[Any], max_new_tokens: int = 96) -> str:
        """The model's greedy reply to these messages, with a loaded model's thinking off."""
        chat = Chat(tuple(map(Message.from_dict, messages)), style=Style(thinking=False))
        seed = derive_seed(self.seed, self.step)
        call = Write(chat=chat, decoding=Decoding(max_new_tokens), seed=seed, helper=self.writer)
        return self._asker.ask(call).text.strip()

    def edit(self, edits: Edit | Sequence[Edit]) -> None:
        """Make these edits while the agent takes this step. Reuse the same objects, which are checked once."""
        if not self.server.has_states:
            raise PlanlensError("an endpoint's states cannot be edited: load the model, or use another policy")
        self.edits += edits if isinstance(edits, Sequence) else [edits]

    def _chat(self, messages: Sequence[Any]) -> Chat:
        return replace(self.frame, tools=tuple(self.tools), messages=tuple(map(Message.from_dict, messages)))

    def _lacks_plan(self, kept: Sequence[Message]) -> bool:
        shown = [text for message in kept for text in plan_texts(message)]
        in_force = (self._history[index] for index in plan_in_force(self._history))
        return any(text not in shown for message in in_force for text in plan_texts(message))


def run_policy(context: PolicyContext, step: int, history: Sequence[Message]) -> Player[Chat]:
    """The prompt that the policy leaves of `history`."""
    context.step = step
    context._history = list(history)
    context._asker = Asker()
    name = context.arm.name

    def attempt() -> Sequence[Message]:
        context.columns = {"reinjected": False}
        context.edits = []
        context.tools = context.frame.tools
        return context.arm.policy(list(history), context)

    kept = yield from context._asker.answered(attempt, f"the policy {name!r}")
    if not (isinstance(kept, list | tuple) and kept and all(isinstance(m, Message | Mapping) for m in kept)):
        raise PlanlensError(f"the policy {name!r} must return a list of one or more messages, not {kept!r:.60}")
    chat = context._chat(kept)
    if (unpaired := _unpaired(chat.messages)) and unpaired > _unpaired(history):
        raise PlanlensError(f"at step {step} the policy {name!r} parts a tool call from its result: keep or drop both")
    return chat


def apply_policy(context: PolicyContext, step: int, history: Sequence[Message]) -> Player[tuple[Chat, dict[str, Any]]]:
    """The same prompt, and the step's columns that say what the policy did."""
    chat = yield from run_policy(context, step, history)
    opening, _, recent = context.split(history)
    planned = bool(plan_in_force(history))
    asked = [(call.chat, answer.prompt_tokens) for call, answer in context._asker.answers if call.helper is None]
    return chat, context.columns | {
        "asked_to_edit": bool(context.edits),
        "has_plan": planned,
        "plan_outside_budget": context._lacks_plan(opening + recent),
        "plan_shown": planned and not context._lacks_plan(chat.messages),
        "rules": context.arm.rules.kept(history, chat.messages),
        "extra_tokens": context._asker.tokens,
        "extra_cached_tokens": sum(context.meter.cached_aside(context.server.units(one), size) for one, size in asked),
    }


def _units(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Each message with the tools' results that follow it."""
    return split_before(messages, lambda message: message.role != "tool")


def _unpaired(messages: Sequence[Message]) -> int:
    """Calls with no result, and results with no call."""
    count = waiting = 0
    is_counted = True
    for message in messages:
        if message.role == "tool":
            waiting -= is_counted
        else:
            count += abs(waiting)
            waiting = len(message.tool_calls)
            is_counted = bool(waiting) or message.role != "assistant"  # an assistant's text may itself be the call
    return count + abs(waiting)


def shortened(result: Message, characters: int) -> Message:
    """With at most that many characters of its start and its end, around a mark that tells the agent."""
    cut = len(result.content) - characters
    mark = f"\n[{cut:,} characters omitted]\n"
    start = characters * 2 // 3
    return result.splice(start, start + cut, mark) if cut > len(mark) else result
