"""Answering an agent's calls with a model that planlens loaded, on any back end."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from planlens.agents.calls import Answer, Call, Chat, Choose, ContextFull, Fault, Listen, Read, Score, Server, Write
from planlens.edits.editor import Editor, Target
from planlens.episodes.episode import Episode
from planlens.models.base import Model
from planlens.models.engine.jobs import Readout
from planlens.models.engine.memory import Memory
from planlens.models.load import load_model
from planlens.prompts.steps import OPEN_THOUGHT, reply_of, span_finder
from planlens.prompts.template import Style
from planlens.prompts.tree import Prompt, Tree, common_prefix

_NOWHERE = np.empty(0, int)
_TAIL = 200  # characters of a prompt that are enough to tokenize what follows it


class ModelServer(Server):
    def __init__(self, model: Model) -> None:
        self.model, self.name, self.memory = model, model.name, Memory()
        self._editor = functools.lru_cache(1024)(functools.partial(Editor, model))

    def provenance(self) -> dict[str, Any]:
        return self.model.provenance()

    def count(self, chat: Chat) -> int:
        return len(self.model.template.encode([self._render(chat)])[0])

    def style(self, episode: Episode) -> Style:
        return self.model.template.style(episode, False)

    def end_step(self) -> None:
        self.memory.sweep()

    def answer(self, calls: Sequence[Any]) -> Sequence[Answer | Fault]:
        texts = [self._render(call.chat) for call in calls]
        prompts = self.model.template.encode(texts)
        tails = [self._tails(call, text) for call, text in zip(calls, texts, strict=True)]
        answers: dict[int, Answer | Fault] = {}
        for index, call in enumerate(calls):
            extra = call.decoding.max_new_tokens if isinstance(call, Write) else max(len(t) for t, _ in tails[index])
            if self.model.window and len(prompts[index]) + extra > self.model.window:
                needed = f"{len(prompts[index])} tokens and {extra} for the reply"
                answers[index] = ContextFull(f"it needs {needed}, and the window is {self.model.window}")
        fit = [index for index in range(len(calls)) if index not in answers]
        if fit:
            some, starts = [calls[i] for i in fit], [prompts[i] for i in fit]
            if isinstance(calls[0], Write):
                answers |= zip(fit, self._write(some, starts, texts[0].endswith(OPEN_THOUGHT)), strict=True)
            else:
                answers |= zip(fit, self._run(some, starts, [tails[i] for i in fit]), strict=True)
        return [answers[index] for index in range(len(calls))]

    def _render(self, chat: Chat) -> str:
        return self.model.template.render(chat.messages, chat.tools, chat.style)

    def _edited(self, prompt: Prompt, call: Call, length: int) -> Prompt:
        chat = call.chat
        if not chat.edits:
            return prompt
        find_span = span_finder(self.model.template, chat.messages, chat.tools, chat.style)
        return self._editor(chat.edits).marked(prompt, Target(length, find_span=find_span), isinstance(call, Write))

    def _tails(self, call: Call, text: str) -> list[tuple[np.ndarray, int]]:
        """Each continuation to put after the prompt, and how many of its last ids to score."""
        template = self.model.template
        if isinstance(call, Score):
            reply = reply_of(template, call.reply, text)
            return [(reply.through_action, reply.scored)]
        if not isinstance(call, Choose):
            return [(_NOWHERE, 0)]
        closing = "\n</think>\n\n" * text.endswith(OPEN_THOUGHT)
        replies = [closing + template.reply_gap + choice + template.reply_end for choice in call.choices]
        options = [template.encode_continuation(text[-_TAIL:], reply) for reply in replies]
        if call.listen:  # each command is scored whole, so that the same pass has its states
            sizes = [
                len(template.encode_continuation(text[-_TAIL:], r.removesuffix(template.reply_end))) for r in replies
            ]
            return [(ids[: size + 1], len(ids[: size + 1])) for ids, size in zip(options, sizes, strict=True)]
        needed = [max((common_prefix(a, b) for b in options if b is not a), default=0) + 1 for a in options]
        return [(ids[:count], len(ids[:count])) for ids, count in zip(options, needed, strict=True)]

    def _write(self, calls: list[Write], prompts: list[np.ndarray], thinking: bool) -> list[Answer]:
        listen = calls[0].listen
        decoding = replace(calls[0].decoding, tap=(listen.site, listen.layer) if listen else None)
        if decoding.until:
            decoding = replace(decoding, until=after_reasoning(decoding.until, thinking))
        starts = [
            self._edited(Prompt.last_token(ids), call, len(ids)) for call, ids in zip(calls, prompts, strict=True)
        ]
        written = self.model.generate(starts, [call.seed for call in calls], decoding, self.memory)
        states = [listen.mean(new.states) if listen and new.states is not None else None for new in written]
        return [
            Answer(
                len(ids),
                len(new.ids),
                OPEN_THOUGHT * thinking + new.text,
                new.finished,
                state,
                edited=bool(start.marks),
            )
            for ids, start, new, state in zip(prompts, starts, written, states, strict=True)
        ]

    def _run(
        self, calls: list[Any], prompts: list[np.ndarray], tails: list[list[tuple[np.ndarray, int]]]
    ) -> list[Answer]:
        tap = calls[0] if isinstance(calls[0], Read) else calls[0].listen

        def read(length: int, tail: np.ndarray) -> np.ndarray:
            if isinstance(tap, Listen):
                return np.arange(length, length + len(tail) - 1)[-tap.window :]
            return np.array([length - 1]) if tap else _NOWHERE

        sequences = [
            self._edited(Prompt(np.r_[ids, tail].astype(np.int32), read(len(ids), tail), scored), call, len(ids))
            for call, ids, some in zip(calls, prompts, tails, strict=True)
            for tail, scored in some
        ]
        site, layers = (tap.site, [tap.layer]) if tap else ("resid", [])
        (readout,) = self.model.run([Tree(sequences)], site, layers, memory=self.memory)
        rows = np.cumsum([0, *map(len, tails)])
        return [
            replace(
                self._result(call, len(ids), [tail for tail, _ in some], readout, row),
                edited=bool(sequences[row].marks),
            )
            for call, ids, some, row in zip(calls, prompts, tails, rows, strict=False)
        ]

    def _result(self, call: Call, tokens: int, tails: list[np.ndarray], readout: Readout, row: int) -> Answer:
        if isinstance(call, Choose):
            index = constrained(tails, readout.logprobs[row : row + len(tails)], call.temperature, call.seed)
            choice, state = call.choices[index], readout.states[row + index, 0].ravel() if call.listen else None
            return Answer(tokens, len(self.model.template.encode_raw(choice, start=False)), choice, state=state)
        if isinstance(call, Score):
            return Answer(tokens, len(tails[0]), logprob=float(readout.total_logprobs[row]))
        return Answer(tokens, state=readout.states[row, 0])


def constrained(options: Sequence[np.ndarray], logprobs: Sequence[np.ndarray], temperature: float, seed: int) -> int:
    """Decode token by token among the tokens that continue some option. Summed scores would favour short ones."""
    alive, rng = list(range(len(options))), np.random.default_rng(seed)
    for depth in range(max(map(len, options))):
        scores = {int(options[i][depth]): logprobs[i][depth] for i in alive if depth < len(options[i])}
        if len(alive) == 1 or not scores:
            break
        tokens = sorted(scores)
        values = np.array([scores[token] for token in tokens])
        token = tokens[int(np.argmax(values / temperature + rng.gumbel(size=len(values)) if temperature else values))]
        alive = [i for i in alive if depth < len(options[i]) and options[i][depth] == token]
    return alive[0]


def after_reasoning(pattern: re.Pattern[str], thinking: bool) -> re.Pattern[str]:
    """The pattern, matched only once a `<think>` block has closed. `thinking` says that the prompt opened one."""
    opening = r".*?</think>" if thinking else r"\s*<think>.*?</think>|(?!\s*<think>)"
    return re.compile(rf"\A(?s:(?:{opening}).*?)(?:{pattern.pattern})", pattern.flags)


def server_of(model: Any) -> Server:
    return model if isinstance(model, Server) else ModelServer(load_model(model, lazy=True))
