"""What a model does with prompts: capture states, score continuations, generate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from planlens.edits.editor import Editor, Target
from planlens.episodes.episode import Episode
from planlens.episodes.fields import episode_fields
from planlens.episodes.io import read_episodes
from planlens.episodes.readers.blocks import is_message
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed
from planlens.models.base import Model
from planlens.models.engine.decoding import Decoding
from planlens.models.load import load_model
from planlens.progress import token_bar
from planlens.prompts.steps import (
    check_read,
    dropped_note,
    dropped_text,
    new_text,
    render_steps,
    span_finder,
    step_prompts,
    step_replies,
)
from planlens.prompts.tree import Prompt, Tree
from planlens.storage.activations import Activations

_PROMPTS_IN_A_TREE = 64


def capture(
    model: Any,
    inputs: Any,
    *,
    layers: Any = None,
    site: str = "resid",
    read: str = "last",
    edits: Any = None,
    keep_reasoning: bool = False,
    progress: bool = True,
) -> Activations:
    """Hidden states: a row for each step of each episode, or for each string or list of token ids.

    Args:
        inputs: Episodes (with or without a plan), lists of chat messages, strings, or token ids.
            A string is read as it is, with no chat template.
        layers: Numbers, `"embed"`, `"final_norm"`, `"paper"`; by default every block.
        site: `"resid"`, `"attn_out"`, `"mlp_out"`, `"heads"` (each head's output before the projection),
            or locally a TransformerLens hook name, in which `{layer}` stands for each of `layers`.
        read: `"last"` for the prompt's last token, or `"tokens"` for a row at each. For episodes also `"reply"`, the
            mean over the step's recorded turn, `"reply:N"` over its last N tokens, and `"span:TAG"`, the mean over the
            text with that tag.
        edits: One of `Add`, `Project`, `Ablate`, `Patch` and `Hide`, or a list. States are read after them.
        keep_reasoning: Keep earlier reasoning that the chat template would drop.
    """
    model = load_model(model, lazy=True)
    where = "last" if read == "tokens" else read
    check_read(where)
    resolved, items, editor = model.layers(site, layers), _items(inputs), Editor(model, edits)
    if all(isinstance(item, Episode | Mapping) or _is_chat(item) for item in items):
        groups, targets, rows = _episode_prompts(model, read_episodes(items), where, keep_reasoning)
    elif where != "last":
        raise PlanlensError(f"read={read!r} needs episodes: a string or a list of ids is read at its last token")
    else:
        prompts = [Prompt.last_token(_ids(model, item, index)) for index, item in enumerate(items)]
        groups, targets = _grouped(prompts), [Target(len(prompt.ids)) for prompt in prompts]
        rows = [{"row": i, "tokens": len(prompt.ids)} for i, prompt in enumerate(prompts)]
    marked = iter(_marked(editor, [prompt for group in groups for prompt in group], targets))
    groups = [[next(marked) for _ in group] for group in groups]
    if read == "tokens":
        ids = [prompt.ids.tolist() for group in groups for prompt in group]
        rows = [
            row | {"position": i, "token": token}
            for row, some in zip(rows, ids, strict=True)
            for i, token in enumerate(some)
        ]
        groups = [[replace(p, read=np.array([i])) for p in group for i in range(len(p.ids))] for group in groups]
    trees = [Tree(group) for group in groups]
    with token_bar(sum(map(len, trees)), "capture", progress) as bar:
        parts = [readout.states for readout in model.run(trees, site, resolved, bar.update)]
    # Attention rows are as long as the longest prompt in their batch.
    width, fill = max(part.shape[-1] for part in parts), 0.0 if "pattern" in site else -np.inf
    values = np.full((len(rows), *parts[0].shape[1:-1], width), fill, dtype=np.float32)
    end = len(rows)
    while parts:
        part = parts.pop()
        values[end - len(part) : end, ..., : part.shape[-1]] = part
        end -= len(part)
    provenance = model.provenance() | {"read": read, "keep_reasoning": keep_reasoning, "edits": editor.describe()}
    return Activations(values, rows, resolved, site, provenance)


def logprobs(model: Any, prompts: Any, continuations: Any, *, edits: Any = None, progress: bool = True) -> pd.DataFrame:
    """The log-probability of each continuation after its prompt, in nats.

    A prompt is a string, token ids, or a list of chat messages; a continuation is a string or token ids.
    The columns are `row`, `tokens`, `logprob` (their sum) and `token_logprobs`. `edits` are as in `capture`.
    """
    model = load_model(model, lazy=True)
    starts, ends = _items(prompts), _items(continuations)
    if len(starts) == 1:
        starts *= len(ends)
    if len(starts) != len(ends):
        raise PlanlensError(f"there are {len(starts)} prompts and {len(ends)} continuations: give one for each")
    scored = []
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if isinstance(end, str) and _is_chat(start):
            end = model.template.encode_continuation(_render(model, start), model.template.reply_gap + end)
        tail = _ids(model, end, index, start=False)
        ids = np.concatenate([_ids(model, start, index, extra=len(tail)), tail])
        scored.append(Prompt(ids, np.empty(0, int), len(tail)))
    targets = [_target(model, start, len(p.ids) - p.scored) for start, p in zip(starts, scored, strict=True)]
    trees = [Tree(group) for group in _grouped(_marked(Editor(model, edits), scored, targets))]
    with token_bar(sum(map(len, trees)), "logprobs", progress) as bar:
        values = [v for readout in model.run(trees, "resid", [], bar.update) for v in readout.logprobs]
    lines = [(index, len(v), v.sum(), v) for index, v in enumerate(values)]
    return pd.DataFrame(lines, columns=["row", "tokens", "logprob", "token_logprobs"])


def generate(
    model: Any, prompts: Any, *, max_new_tokens: int = 64, temperature: float = 0.0, seed: int = 0, edits: Any = None
) -> pd.DataFrame:
    """Continue each prompt: a string, token ids, or a list of chat messages.

    Decoding is greedy, or at a `temperature` samples from the whole distribution, seeded by `seed` and
    the prompt's place in the list. The columns are `row`, `text`, `ids` and `finished`, which is False
    where `max_new_tokens` cut the text. `edits` are as in `capture`, and each says with `at` whether it acts on new
    tokens.
    """
    decoding, model = Decoding(max_new_tokens, temperature), load_model(model, lazy=True)
    items = _items(prompts)
    starts = [Prompt.last_token(_ids(model, item, i, extra=max_new_tokens)) for i, item in enumerate(items)]
    targets = [_target(model, item, len(start.ids)) for item, start in zip(items, starts, strict=True)]
    starts = _marked(Editor(model, edits), starts, targets, generating=True)
    written = model.generate(starts, [derive_seed(seed, index) for index in range(len(starts))], decoding)
    lines = [(index, new.text, new.ids, new.finished) for index, new in enumerate(written)]
    return pd.DataFrame(lines, columns=["row", "text", "ids", "finished"])


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and is_message(item[0])


def _items(inputs: Any) -> list[Any]:
    """One input or many, as a list of inputs."""
    inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        raise PlanlensError("give the strings, or lists of token ids without padding, not the tokenizer's output")
    if isinstance(inputs, str | Episode | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    items = list(inputs)
    if not items:
        raise PlanlensError("the list of inputs is empty")
    return [items] if _is_chat(items) or isinstance(items[0], Integral) else items


def _render(model: Model, messages: Any) -> str:
    episode = messages if isinstance(messages, Episode) else Episode("prompt", messages)
    return model.template.render(episode.messages, episode.tools, model.template.style(episode, False))


def _ids(model: Model, item: Any, index: int, start: bool = True, extra: int = 0) -> np.ndarray:
    try:
        if isinstance(item, str):
            ids = model.template.encode_raw(item, start)
        elif isinstance(item, Episode) or _is_chat(item):
            ids = model.template.encode([_render(model, item)])[0]
        else:
            ids = np.asarray(item.tolist() if hasattr(item, "tolist") else item)
            if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
                raise PlanlensError("it is not a string, a list of token ids or a list of messages")
        model.check_ids(ids, extra)
    except PlanlensError as error:
        raise PlanlensError(f"input {index}: {error}") from None
    return ids.astype(np.int32)


def _target(model: Model, item: Any, length: int) -> Target:
    if not (isinstance(item, Episode) or _is_chat(item)):
        return Target(length)
    episode = item if isinstance(item, Episode) else Episode("prompt", item)
    style = model.template.style(episode, False)
    return Target(length, find_span=span_finder(model.template, episode.messages, episode.tools, style))


def _marked(
    editor: Editor, prompts: Sequence[Prompt], targets: Sequence[Target], generating: bool = False
) -> list[Prompt]:
    marked = [
        editor.marked(prompt, replace(target, index=index, count=len(prompts)), generating)
        for index, (prompt, target) in enumerate(zip(prompts, targets, strict=True))
    ]
    editor.check_used()
    return marked


def _grouped(prompts: list[Prompt]) -> list[list[Prompt]]:
    return [prompts[i : i + _PROMPTS_IN_A_TREE] for i in range(0, len(prompts), _PROMPTS_IN_A_TREE)]


def _episode_prompts(
    model: Model, episodes: list[Episode], read: str, keep_reasoning: bool
) -> tuple[list[list[Prompt]], list[Target], list[dict[str, Any]]]:
    """Each episode's prompts, and for each prompt in turn its target and its labels."""
    groups, targets, rows, faults, dropped = [], [], [], [], set()
    for episode in episodes:
        try:
            if not episode.steps:
                raise PlanlensError("it has no step, that is, no assistant turn: add one to read before it")
            style = model.template.style(episode, keep_reasoning)
            texts = render_steps(model.template, episode, style)
            replies = step_replies(model.template, episode, texts) if read.startswith("reply") else ()
            prompts = step_prompts(model.template, episode, style, texts, read, replies)
            readable = {step: prompt for step, prompt in enumerate(prompts) if prompt is not None}
            if not readable:
                raise PlanlensError(f"no step has anything to read for {read!r}: check the tag")
            for prompt in readable.values():
                model.check_ids(prompt.ids)
        except PlanlensError as error:
            faults.append(f"episode {episode.id!r}: {error}")
            continue
        dropped |= dropped_text(episode, texts)
        groups.append(list(readable.values()))
        offsets, fields = episode.offsets, episode_fields(episode)
        news, indices = new_text(episode), episode.steps
        for step, prompt in readable.items():
            find_span = span_finder(model.template, episode.messages[: indices[step]], episode.tools, style)
            length = len(prompt.ids) - (len(replies[step].ids) if replies else 0)
            targets.append(Target(length, step=(episode.id, step), find_span=find_span))
            labels = {"episode": episode.id, "step": step, "offset": offsets[step] if offsets else np.nan}
            rows.append(labels | {"tokens": len(prompt.ids), "text": news[step]} | fields)
    if not groups:
        raise PlanlensError(faults[0])
    for fault in faults:
        warn(f"left out {fault}")
    for kind in sorted(dropped):
        warn(dropped_note(kind))
    return groups, targets, rows
