"""From verdicts to alarms, and from alarms to interventions."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from planlens.agents.calls import Fault, Listen, Player, Server, drive
from planlens.agents.native import Conversation
from planlens.agents.server import ModelServer, server_of
from planlens.agents.watching import Check, Stopped, guided
from planlens.companion.llm import LLMMonitor
from planlens.companion.monitors import parts_of
from planlens.companion.probe import ProbeMonitor
from planlens.companion.verdict import (
    DEGRADED,
    DRIFTING,
    LOOPING,
    ON_TRACK,
    STUCK,
    UNKNOWN,
    Monitor,
    MonitorContext,
    Verdict,
)
from planlens.episodes.episode import Episode, Message
from planlens.episodes.turns import Turn, action_in, turns_of
from planlens.errors import PlanlensError, warn

MODES, REMEDIES = ("whisper", "surface", "autonomous"), ("guide", "redo", "stop")
GUIDANCE = {
    LOOPING: "You are repeating yourself. Do something that you have not tried yet.",
    DRIFTING: "You have left the task. Read it again, and do what it needs next.",
    STUCK: "This is getting nowhere. Try another way.",
    DEGRADED: "You may be going in circles. Read the task again, and do something that you have not tried yet.",
}


def ask_in_terminal(check: Check) -> str | bool:
    print(f"\nStep {check.step}: {check.status}. {check.reason}\nGuidance: {check.guidance}")
    while (choice := input("[a]ccept, [e]dit or [d]ismiss? ").strip().lower()[:1]) not in ("a", "e", "d"):
        pass
    return input("Your guidance: ").strip() if choice == "e" else choice == "a"


@dataclass(frozen=True, eq=False)
class Companion:
    """A monitor, and what to do when it sees trouble. Give it to an `Agent`, or call `watch` in your own loop.

    Args:
        monitor: A built-in monitor, or a function of the turns and a `MonitorContext` that gives a `Verdict` or None.
        mode: `"whisper"` puts guidance in the next prompt only. `"surface"` first asks `on_alarm`.
            `"autonomous"` applies `remedy`.
        hits: Verdicts of trouble in a row that raise an alarm.
        cooldown: Steps after an alarm in which there is no other.
        guidance: Your own, in place of the monitor's or ours.
        remedy: `"guide"` keeps the guidance in the history, `"redo"` also takes the step again, `"stop"` ends the run.
        on_alarm: Given the `Check`, it returns True to accept, other guidance, or False to dismiss.
            By default a person is asked in the terminal.
        task_types: Watch only these kinds of task.
    """

    monitor: Monitor
    _: KW_ONLY
    mode: str = "whisper"
    hits: int = 1
    cooldown: int = 2
    guidance: str | None = None
    remedy: str = "guide"
    on_alarm: Callable[[Check], Any] = ask_in_terminal
    task_types: Collection[str] | None = None

    def __post_init__(self) -> None:
        if not callable(self.monitor) or isinstance(self.monitor, type):
            raise PlanlensError(f"give a monitor, such as ProbeMonitor(probe), or a function, not {self.monitor!r:.60}")
        if self.mode not in MODES or self.remedy not in REMEDIES or self.hits < 1 or self.cooldown < 0:
            raise PlanlensError(
                f"mode is one of {MODES} and remedy one of {REMEDIES}; hits is at least 1 and cooldown 0"
            )
        if (self.remedy != "guide" and self.mode != "autonomous") or (
            self.on_alarm is not ask_in_terminal and self.mode != "surface"
        ):
            raise PlanlensError('a remedy needs mode="autonomous", and on_alarm needs mode="surface"')
        if len({probe.listen for probe in self._probes}) > 1:
            raise PlanlensError("a companion reads one layer with one window: use probes that agree in both")
        if self.task_types is not None:
            kinds = [self.task_types] if isinstance(self.task_types, str) else sorted(self.task_types)
            object.__setattr__(self, "task_types", tuple(kinds))

    def watch(self, task: str = "", *, task_type: str | None = None, model: Any = None, seed: int = 0) -> "Watch":
        """Start to watch one episode. `model` is for an `LLMMonitor` that has none of its own."""
        if model is None and any(isinstance(m, LLMMonitor) and m.model is None for m in parts_of(self.monitor)):
            raise PlanlensError("the LLMMonitor has no model to ask: give one to it, or here with model=")
        if self.task_types is not None and task_type is None:
            raise PlanlensError("this companion watches only some kinds of task: give the task's task_type")
        is_on = self.task_types is None or task_type in self.task_types
        return Watch(self, task, is_on, None if model is None else server_of(model), seed)

    @property
    def _probes(self) -> list[ProbeMonitor]:
        return [part for part in parts_of(self.monitor) if isinstance(part, ProbeMonitor)]

    def _listening(self, server: Server) -> Listen | None:
        """What the companion reads from the agent's model, after a check that it can."""
        for probe in self._probes:
            if not isinstance(server, ModelServer):
                raise PlanlensError(
                    "a probe needs hidden states, which an endpoint lacks: load the model, or use an LLMMonitor"
                )
            probe.check_model(server.provenance(), server.model.d_model)
        return next((probe.listen for probe in self._probes), None)


class Watch:
    """One episode under a companion. `log` has every `Check`."""

    def __init__(self, companion: Companion, task: str, is_on: bool, server: Server | None, seed: int) -> None:
        self._companion, self._task, self._is_on, self._server, self._seed = companion, task, is_on, server, seed
        self.log: list[Check] = []
        self._turns: list[Turn] = []
        self._hits, self._quiet_until = 0, -1
        self._seen = 0  # the steps that `compact` has looked at
        self._latest: Check | None = None  # its check of the last of them
        self._lasting: dict[int, Check] = {}  # by step, the checks whose response stays in the history

    def check(self, reply: str | None, observation: str = "", *, action: str | None = None, state: Any = None) -> Check:
        """Look at the agent's `reply` to `observation`, before its action is carried out. It never raises."""
        reply = str(reply or "")
        turn = Turn(str(observation or ""), reply, action_in(reply) if action is None else str(action))
        return next(drive([self.checking(turn, state)], None, 1))

    def compact(self, messages: Iterable[Any]) -> list[Any]:
        """Look at the steps that are new in your agent's whole history, and give the messages to send next.

        They come back as the same type, with any guidance in them. Under the remedy `stop` it raises `PlanlensError`.
        """
        conversation = Conversation(messages)
        return conversation.like_the_originals(self._steered(conversation.messages, conversation.messages))

    def _steered(self, history: list[Message], shown: list[Message]) -> list[Message]:
        """`shown` is what a policy has left of the history."""
        episode = Episode("history", tuple(history))
        self._task = self._task or episode.task
        for turn in turns_of(episode)[self._seen :]:
            self._latest = next(drive([self.checking(turn, None)], None, 1))
            if self._latest.response in ("guide", "redo"):
                self._lasting[self._seen] = self._latest
            self._seen += 1
        if self._latest and self._latest.response == "stop":
            raise Stopped(f"The companion stopped this run: {self._latest.reason}")
        starts = [*episode.steps, len(history)]
        changed: dict[int, Message | None] = {}
        for step, check in self._lasting.items():
            if step + 1 >= len(starts):
                continue
            last = starts[step + 1] - 1
            if check.response == "redo":  # the step has been carried out, so it can only be left out of the prompt
                own = [i for i in range(starts[step], last + 1) if i == starts[step] or history[i].role == "tool"]
                changed |= dict.fromkeys(map(id, (history[index] for index in own if len(own) > 1)))
                changed |= dict.fromkeys(map(id, history[starts[step] : last + 1] if len(own) == 1 else ()))
                last = next(i for i in range(last, -1, -1) if changed.get(id(history[i]), True))
            changed[id(history[last])] = guided(changed.get(id(history[last])) or history[last], check.guidance)
        shown = list(filter(None, (changed.get(id(message), message) for message in shown)))
        whisper = self._latest.guidance if self._latest and self._latest.response == "whisper" else None
        return [*shown[:-1], guided(shown[-1], whisper)]

    def checking(self, turn: Turn, state: np.ndarray | None) -> Player[Check]:
        self._turns.append(turn)
        check = Check(len(self._turns) - 1)
        if self._is_on:
            check = yield from self._looked(check, state)
        if check.alarm:
            self._hits, self._quiet_until = 0, check.step + self._companion.cooldown
            check = self._responded(check)
        if check.response == "redo":
            self._turns.pop()
        if check.fault and not any(earlier.fault for earlier in self.log):
            warn(f"the companion failed, and the agent goes on without it at that step: {check.fault}")
        self.log.append(check)
        return check

    def _looked(self, check: Check, state: np.ndarray | None) -> Player[Check]:
        companion, context = self._companion, MonitorContext(self._task, check.step, self._seed, state, self._server)
        own = 0.0

        def look() -> Verdict | None:
            nonlocal own
            start = time.perf_counter()
            try:
                return companion.monitor(list(self._turns), context)
            finally:
                own += time.perf_counter() - start

        try:
            verdict = yield from context._asker.answered(look, "a monitor")
            if not isinstance(verdict, Verdict | None):
                raise TypeError(f"a monitor returns a Verdict or None, not {verdict!r:.60}")
        except Exception as error:
            fault = str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}"
            verdict, check = Verdict(UNKNOWN, reason="the monitor failed"), replace(check, fault=fault)
        check = replace(check, tokens=context._asker.tokens, seconds=own + context._asker.seconds)
        if verdict is None:
            return check
        self._hits = 0 if verdict.status == ON_TRACK else self._hits + verdict.is_trouble
        alarm = verdict.is_trouble and self._hits >= companion.hits and check.step > self._quiet_until
        guidance = (companion.guidance or verdict.guidance or GUIDANCE[verdict.status]) if alarm else None
        check = replace(check, status=verdict.status, score=verdict.score, reason=verdict.reason)
        return replace(check, alarm=alarm, guidance=guidance)

    def _responded(self, check: Check) -> Check:
        companion = self._companion
        if companion.mode != "surface":
            return replace(check, response="whisper" if companion.mode == "whisper" else companion.remedy)
        try:
            decision = companion.on_alarm(check)
        except Exception as error:
            return replace(check, response="dismissed", guidance=None, fault=f"{type(error).__name__}: {error}")
        guidance = None if not decision else decision if isinstance(decision, str) else check.guidance
        return replace(check, response="whisper" if guidance else "dismissed", guidance=guidance)
