"""What a model does with prompts: capture states, score continuations, generate."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from planlens.activations.cache import Activations
from planlens.episodes.episode import Episode
from planlens.episodes.fields import episode_fields
from planlens.episodes.io import read_episodes
from planlens.episodes.readers.chat import is_message
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed
from planlens.models.base import Model
from planlens.models.decoding import Decoding
from planlens.models.load import load_model
from planlens.progress import token_bar
from planlens.prompts.steps import (
    check_read,
    dropped_note,
    dropped_text,
    new_text,
    render_steps,
    step_prompts,
    step_replies,
)
from planlens.prompts.tree import Prompt, Tree

_PROMPTS_IN_A_TREE = 64


def capture(
    model: Any,
    inputs: Any,
    *,
    layers: Any = None,
    site: str = "resid",
    read: str = "last",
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
        read: `"last"` for the prompt's last token. For episodes also `"reply"`, the mean over the
            step's recorded turn, and `"span:TAG"`, the mean over the text with that tag.
        keep_reasoning: Keep earlier reasoning that the chat template would drop.
    """
    model = load_model(model, lazy=True)
    check_read(read)
    resolved, items = model.layers(site, layers), _items(inputs)
    if all(isinstance(item, Episode | Mapping) or _is_chat(item) for item in items):
        trees, rows = _episode_trees(model, read_episodes(items), read, keep_reasoning)
    elif read != "last":
        raise PlanlensError(f"read={read!r} needs episodes: a string or a list of ids is read at its last token")
    else:
        prompts = [Prompt.last_token(_ids(model, item, index)) for index, item in enumerate(items)]
        trees, rows = _trees(prompts), [{"row": i, "tokens": len(p.ids)} for i, p in enumerate(prompts)]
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
    provenance = model.provenance() | {"read": read, "keep_reasoning": keep_reasoning}
    return Activations(values, rows, resolved, site, provenance)


def logprobs(model: Any, prompts: Any, continuations: Any, *, progress: bool = True) -> pd.DataFrame:
    """The log-probability of each continuation after its prompt, in nats.

    A prompt is a string, token ids, or a list of chat messages; a continuation is a string or token ids.
    The columns are `row`, `tokens`, `logprob` (their sum) and `token_logprobs`.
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
    trees = _trees(scored)
    with token_bar(sum(map(len, trees)), "logprobs", progress) as bar:
        values = [v for readout in model.run(trees, "resid", [], bar.update) for v in readout.logprobs]
    lines = [(index, len(v), v.sum(), v) for index, v in enumerate(values)]
    return pd.DataFrame(lines, columns=["row", "tokens", "logprob", "token_logprobs"])


def generate(
    model: Any, prompts: Any, *, max_new_tokens: int = 64, temperature: float = 0.0, seed: int = 0
) -> pd.DataFrame:
    """Continue each prompt: a string, token ids, or a list of chat messages.

    Decoding is greedy, or at a `temperature` samples from the whole distribution, seeded by `seed` and
    the prompt's place in the list. The columns are `row`, `text`, `ids` and `finished`, which is False
    where `max_new_tokens` cut the text.
    """
    decoding, model = Decoding(max_new_tokens, temperature), load_model(model, lazy=True)
    starts = [Prompt.last_token(_ids(model, item, i, extra=max_new_tokens)) for i, item in enumerate(_items(prompts))]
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


def _trees(prompts: Sequence[Prompt]) -> list[Tree]:
    return [Tree(prompts[i : i + _PROMPTS_IN_A_TREE]) for i in range(0, len(prompts), _PROMPTS_IN_A_TREE)]


def _episode_trees(
    model: Model, episodes: list[Episode], read: str, keep_reasoning: bool
) -> tuple[list[Tree], list[dict[str, Any]]]:
    trees, rows, faults, dropped = [], [], [], set()
    for episode in episodes:
        try:
            if not episode.steps:
                raise PlanlensError("it has no step, that is, no assistant turn: add one to read before it")
            style = model.template.style(episode, keep_reasoning)
            texts = render_steps(model.template, episode, style)
            replies = step_replies(model.template, episode, texts) if read == "reply" else ()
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
        trees.append(Tree(list(readable.values())))
        offsets, fields = episode.offsets, episode_fields(episode)
        news = new_text(episode)
        for step, prompt in readable.items():
            labels = {"episode": episode.id, "step": step, "offset": offsets[step] if offsets else np.nan}
            rows.append(labels | {"tokens": len(prompt.ids), "text": news[step]} | fields)
    if not trees:
        raise PlanlensError(faults[0])
    for fault in faults:
        warn(f"left out {fault}")
    for kind in sorted(dropped):
        warn(dropped_note(kind))
    return trees, rows
