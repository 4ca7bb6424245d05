"""One live episode."""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from planlens.agents.agent import FORMAT, PATIENCE, REMINDER, Agent
from planlens.companion.remedies import AGAIN, Check, guided
from planlens.environments.base import Environment, Observation
from planlens.episodes.anatomy import read_reply
from planlens.episodes.episode import STYLE, Episode
from planlens.episodes.grammar import ACTION_WRITTEN, find_command, find_thought
from planlens.episodes.message import ACTION, GUARD, PLAN, RESULT, Message, Span
from planlens.episodes.plans import GUARD_RESUME
from planlens.episodes.turns import Turn
from planlens.errors import PlanlensError
from planlens.hashing import derive_seed
from planlens.models.sampling import Decoding
from planlens.policies.context import PolicyContext, apply_policy
from planlens.prompts.chat import Chat
from planlens.serving.calls import Answer, Choose, Fault, Listen, Player, Write
from planlens.serving.errors import described

_EXTRA = ("extra_tokens", "extra_cached_tokens")  # of a policy's own calls
_TRIES = 3  # at writing an action that is not forbidden, after which the last one stands


class _Crash(Fault):
    outcome = "environment_error"


class _Attempt(NamedTuple):
    """One reply at a step. `number` counts the replies before it at that step, and `chat` ends with it."""

    number: int
    turn: Turn
    answer: Answer
    chat: Chat


class Play:
    """`run()` gives the episode as a record of our format, with its outcome and a `log` of steps in `meta`."""

    reminder = REMINDER
    until: re.Pattern[str] | None = ACTION_WRITTEN  # ends a written reply

    def __init__(self, agent: Agent, task: Environment, context: PolicyContext, listen: Listen | None) -> None:
        self.agent = agent
        self._original = task
        self.context = context
        self.server = context.server
        self.seed = context.seed
        self._listen = listen
        self.template = self.server.template if self.server.has_states else None
        self._looks_first = bool(agent.companion and agent.companion.looks_first)
        self._last_check = Check(-1)  # its response may act on the next reply
        self._mode = agent.mode or (task.mode if self.server.has_states and not task.tools else "free")
        self._guard_after = task.guard_after if agent.guard_after == "default" else agent.guard_after
        usual = "\n\n".join(filter(None, [task.instructions, self.reply_format()]))
        prompt = usual if agent.system is None else agent.system
        self.messages = [Message("system", prompt)] if prompt else []
        self.log: list[dict[str, Any]] = []
        self._guard_cost = {"guard_tokens": 0.0, "guard_cached_tokens": 0.0}

    def run(self) -> Player[dict[str, Any]]:
        try:
            self.task = copy.deepcopy(self._original)
        except Exception as error:
            raise PlanlensError(f"cannot copy {self._original!r} ({error}): open what it needs in reset()") from None
        try:
            ending = {"outcome": (yield from self._steps())}
        except Fault as fault:
            ending = {"outcome": fault.outcome, "error": str(fault)}
        finally:
            with contextlib.suppress(Exception):  # the episode is over, whatever happens here
                self.task.close()
        meta = {"success": ending["outcome"] == "success", **self._guard_cost, "log": self.log}
        return self._record({**self._original.meta, **ending, **meta}).to_dict()

    def _record(self, meta: dict[str, Any]) -> Episode:
        frame = self.context.frame
        if self.template and (frame.tools or self.template.can_think):
            meta = meta | {STYLE: self.template.record_of(frame.style)}
        elif frame.style.thinking is not None:
            meta = meta | {STYLE: {"thinking": frame.style.thinking}}
        return Episode("", tuple(self.messages or [Message("user")]), meta, frame.tools)

    def _steps(self) -> Player[str]:
        with crashes():
            seen = self.observe(self.task.reset(self.seed % 2**32))
            self._script = list(self.task.solution()) if self._mode == "expert" else []
        self._watch, meta = None, self._original.meta
        if companion := self.agent.companion:
            task, kind = str(meta.get("task", seen.text)), str(meta.get("task_type", "task"))
            self._watch = companion.watch(task, task_type=kind, model=self.server, seed=self.seed)
        for step in range(self.agent.max_steps):
            if seen.done or (self._mode == "expert" and step == len(self._script)):
                return "success" if seen.done and seen.success else "failure"
            if step == self._guard_after:
                yield from self._plan(step)
            seen = yield from self._step(step, seen)
            if self._last_check.response == "stop" and not seen.done:
                return "stopped"
            if [line["readable"] for line in self.log[-PATIENCE:]] == [False] * PATIENCE:
                return "unreadable"
        return "step_limit" if not seen.done else "success" if seen.success else "failure"

    def _step(self, step: int, seen: Observation) -> Player[Observation]:
        """Get a reply, carry out its action, and have the companion judge it. A step is redone at most once."""
        earlier = [line["readable"] for line in self.log[1 - PATIENCE :]]
        line: dict[str, Any] = {"step": step, "action": None, "readable": False}
        line |= dict.fromkeys([*_EXTRA, "prompt_tokens", "uncached_tokens", "new_tokens"], 0)
        line |= {"seconds": 0.0, "checks": []} if self._watch else {}
        attempt = yield from self._attempt(line, seen, 0)
        if self._watch and self._looks_first:
            yield from self._judge(line, attempt, [])
            if self._last_check.response in AGAIN:
                line["checks"][-1]["discarded"] = attempt.turn.reply
                self._discard()
                attempt = yield from self._attempt(line, seen, attempt.number + 1)
                yield from self._judge(line, attempt, [])
        self.log.append(line)
        if self._last_check.response == "stop":
            return seen
        length = len(self.messages)
        if line["readable"]:
            seen = self.carry_out(line["action"])
            self.log[-1] = line = dict(seen.info) | line | {"valid": bool(seen.valid)}
            if seen.broken or self._original.rules:
                line["broken"] = list(seen.broken)
        elif earlier != [False] * (PATIENCE - 1):
            seen = self.observe(Observation(self.reminder, choices=seen.choices))
        if self._watch and self._looks_first:
            self._watch.add_results(self.messages[length:])
        elif self._watch:
            yield from self._judge(line, attempt, self.messages[length:])
            if self._last_check.response in AGAIN:
                self._watch.keep(self._last_check, len(self.messages), is_done=True)
        if self._last_check.response == "guide" and not seen.done and len(self.messages) > length:
            self.messages[-1] = guided(self.messages[-1], self._last_check.guidance)
        return seen

    def _attempt(self, line: dict[str, Any], seen: Observation, number: int) -> Player[_Attempt]:
        """Add a reply to the history, under the latest check's remedy. Its action and its cost go into `line`."""
        check = self._last_check
        history = self._watch.shown(self.messages) if self._watch else self.messages
        chat, done = yield from apply_policy(self.context, line["step"], history)
        line |= done | {name: line[name] + done[name] for name in _EXTRA}
        whisper = check.guidance if check.response in ("whisper", "forbid") else None
        chat = replace(chat, messages=(*chat.messages[:-1], guided(chat.messages[-1], whisper)))
        allowed = [choice for choice in seen.choices if choice not in check.forbidden] or seen.choices
        temperature = self.agent.temperature if check.temperature is None else check.temperature
        for tries in range(_TRIES):
            answer = yield from self._act(line["step"], chat, allowed, number + tries, temperature)
            line["prompt_tokens"] += answer.prompt_tokens
            line["uncached_tokens"] += self.context.meter.uncached(self.server.units(chat), answer.prompt_tokens)
            line["new_tokens"] += answer.new_tokens
            if self._watch:
                line["seconds"] += answer.seconds
            action = self.say(answer, seen.choices)
            if tries == _TRIES - 1 or action not in check.forbidden:
                break
            self.messages.pop()
            temperature = max(temperature, 1.0)
        line |= {"action": action, "readable": action is not None, "edited": answer.edited}
        if answer.thought_tokens:
            line |= {"thought_tokens": answer.thought_tokens, "thought_cut": answer.thought_cut}
        turn = replace(Turn.of(read_reply(self.messages[-1]), seen.text), action=action or "")
        return _Attempt(number + tries, turn, answer, replace(chat, messages=(*chat.messages, self.messages[-1])))

    def _judge(self, line: dict[str, Any], attempt: _Attempt, results: list[Message]) -> Player[None]:
        assert self._watch is not None
        turn = attempt.turn if self._looks_first else attempt.turn.with_results(results)
        chat = replace(attempt.chat, messages=(*attempt.chat.messages, *results))
        self._last_check = yield from self._watch.checking(turn, attempt.answer.state, chat, not self._looks_first)
        line["checks"].append(asdict(self._last_check))

    def _discard(self) -> None:
        """Take the latest reply back. The episode keeps every step that a remedy hides."""
        self.messages.pop()
        if self._last_check.response == "redo":
            self.messages[-1] = guided(self.messages[-1], self._last_check.guidance)
        elif self._watch:
            self._watch.keep(self._last_check, len(self.messages), is_done=False)

    def carry_out(self, action: str) -> Observation:
        with crashes():
            return self.observe(self.task.step(action))

    def observe(self, seen: Observation) -> Observation:
        if not isinstance(seen, Observation):
            raise TypeError(f"reset and step must return a planlens.Observation, not {seen!r:.60}")
        listed = self.agent.show_choices and seen.choices and not seen.done
        text = seen.text + (f"\nCommands: {'; '.join(seen.choices)}" if listed else "")
        # After a reply with no command, the text would otherwise be taken for a person's.
        follows_words = any(m.role == "assistant" and not m.ranges(ACTION) for m in self.messages[-1:])
        self.messages.append(Message("user", text, (RESULT,) * follows_words, is_error=None if seen.valid else True))
        return seen

    def _plan(self, step: int) -> Player[None]:
        agent, request = self.agent, Message("user", self.agent.guard, (GUARD,))
        plan = self.task.plan
        if plan is None and self._mode == "expert":
            plan = "\n".join(f"{number}. {action}" for number, action in enumerate(self._script[step:], 1))
        elif plan is None:  # written from the whole history, so that every policy starts from the same kind of plan
            chat = replace(self.context.frame, messages=(*self.messages, request))
            decoding = Decoding(agent.plan_tokens, agent.temperature)
            seed = derive_seed(self.seed, "plan")
            answer = yield Write(chat=chat, decoding=decoding, seed=seed, thinking_tokens=agent.thinking_tokens)
            plan = answer.text.strip()
            cached = self.context.meter.cached_aside(self.server.units(chat), answer.prompt_tokens)
            self._guard_cost = {"guard_tokens": answer.prompt_tokens + answer.new_tokens, "guard_cached_tokens": cached}
        self.messages += [request, Message("assistant", plan, (PLAN,)), Message("user", GUARD_RESUME, (GUARD,))]

    def _act(self, step: int, chat: Chat, choices: Sequence[str], attempt: int, temperature: float) -> Player[Answer]:
        agent, seed = self.agent, derive_seed(self.seed, step) + attempt
        call: dict[str, Any] = {"chat": chat, "is_step": True, "listen": self._listen, "seed": seed}
        call["edits"] = tuple(self.context.edits)
        if self._mode == "expert":
            return Answer(0, text=self._script[step])
        if self._mode == "free":
            decoding = Decoding(agent.max_new_tokens, temperature, self.until)
            example = self.example(choices[seed % len(choices)] if choices else "look")
            return (yield Write(decoding=decoding, thinking_tokens=agent.thinking_tokens, example=example, **call))
        if not choices:
            raise PlanlensError(f'{self._original!r} lists no admissible commands at step {step}: use mode="free"')
        return (yield Choose(choices=tuple(dict.fromkeys(choices)), temperature=temperature, **call))

    def reply_format(self) -> str:
        """What the system prompt says after the task's instructions."""
        return (self._original.reply_format or FORMAT) if self._mode == "free" else ""

    def example(self, command: str) -> str:
        """How a dry run ends its reply."""
        return f"\nAction: {command}"

    def say(self, answer: Answer, choices: Sequence[str]) -> str | None:
        """Add the reply to the history, and give its action."""
        text = answer.text.strip()
        place = find_command(text, choices, answer.finished) if self._mode == "free" else (0, len(text))
        spans = (Span(ACTION, *place),) if place else ()
        message = Message("assistant", text, spans=spans, reasoning=answer.reasoning)
        unplanned = self._guard_after is None and not any(earlier.texts(PLAN) for earlier in self.messages)
        if unplanned and (thought := find_thought(text)):
            message = replace(message, spans=(*message.spans, Span(PLAN, *thought)))
        self.messages.append(message)
        if place is None:
            return None
        action = text[place[0] : place[1]]
        return action if action in choices else next((c for c in choices if c.lower() == action.lower()), action)


@contextlib.contextmanager
def crashes() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Crash(described(error)) from error
