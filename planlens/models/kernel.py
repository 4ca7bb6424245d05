"""Running a prefix tree through a model, pass by pass. Every back end uses this.

This file's source is sent to the NDIF server. It may use only torch and builtins, and takes and
gives only tensors and builtins. `jobs.make_job` says what a job holds, and `Anatomy.setup` a setup.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def run_job(
    job: dict[str, Any],
    setup: dict[str, Any],
    forward: Callable[..., Any],
    cache: Any = None,
    held: Any = None,
    visit: Any = None,
) -> tuple[dict[str, Any], Any, Any]:
    """Make the job's passes, and give the states read, the key-value cache and the nodes in it.

    `forward(step, inputs)` runs the model once. It gives the states at `step["picks"]` for each tap,
    the final states at `step["score_picks"]`, and the cache if `step["keeps_cache"]`.
    `cache` and `held` may bring the first nodes from an earlier job, or a `memory.Visit` any of them.
    """
    sums: list[Any] = []
    finals = []
    for start, stop, past_from_cache, keeps_cache in job["passes"]:
        if visit is not None:
            nodes, keys, cache = visit.recall(start, stop)
        else:
            ancestors = torch.nonzero(job["ends"][:start] > start)[:, 0]
            keys = torch.cat([ancestors, torch.arange(start, stop)])
            nodes = keys[len(ancestors) :] if past_from_cache else keys
            if past_from_cache:
                keep_in_cache(cache, torch.searchsorted(held, ancestors))
            else:
                cache = setup["cache_class"]() if keeps_cache else None
        reads = (job["read_nodes"] >= start) & (job["read_nodes"] < stop)
        scores = (job["score_nodes"] >= start) & (job["score_nodes"] < stop)
        step = {
            "keys": keys,
            "nodes": nodes,
            "picks": torch.searchsorted(nodes, job["read_nodes"][reads]),
            "score_picks": torch.searchsorted(nodes, job["score_nodes"][scores]),
            "keeps_cache": keeps_cache,
        }
        inputs = {"input_ids": job["tokens"][nodes][None].to(setup["device"]), "use_cache": cache is not None}
        if cache is not None:
            inputs["past_key_values"] = cache
        if job["packed"]:
            inputs["position_ids"] = job["positions"][nodes][None].to(setup["device"])
            inputs["attention_mask"] = tree_mask(job, setup, nodes, keys)
        states, final, cache = forward(step, {**inputs, **setup["forward_options"]})
        held = keys
        if visit is not None:
            visit.remember(nodes, cache)
        if not sums:
            sums = [torch.zeros(len(job["read_counts"]), *state.shape[1:]) for state in states]
        for total, state in zip(sums, states, strict=True):
            total.index_add_(0, job["read_rows"][reads], state.float().cpu())
        if scores.any():
            finals.append(final)
    for total in sums:
        total /= job["read_counts"].view(-1, *[1] * (total.dim() - 1))
    return {"states": sums, "finals": torch.cat(finals) if finals else None}, cache, held


def keep_in_cache(cache: Any, indices: Any) -> None:
    for layer in cache.layers:
        if layer.keys is None:
            continue
        if int(indices[-1]) == len(indices) - 1:
            layer.keys, layer.values = layer.keys[:, :, : len(indices)], layer.values[:, :, : len(indices)]
        else:
            chosen = indices.to(layer.keys.device)
            layer.keys, layer.values = (layer.keys.index_select(2, chosen), layer.values.index_select(2, chosen))


def tree_mask(job: dict[str, Any], setup: dict[str, Any], nodes: Any, keys: Any) -> Any:
    """Each node attends to itself and its ancestors.

    The mask is additive, because eager attention would add a boolean one to its scores unnoticed.
    """
    device, dtype = setup["device"], setup["dtype"]
    ends, positions = job["ends"].to(device), job["positions"].to(device)
    nodes, keys = nodes.to(device)[:, None], keys.to(device)[None]
    hidden = (keys > nodes) | (ends[keys] <= nodes)
    masks = {}
    for kind, window in setup["windows"].items():
        blocked = hidden | (positions[keys] <= positions[nodes] - window) if window else hidden
        mask = torch.zeros(blocked.shape, dtype=dtype, device=device)
        masks[kind] = mask.masked_fill_(blocked, torch.finfo(dtype).min)[None, None]
    return masks if len(masks) > 1 else masks.popitem()[1]


def score_job(job: dict[str, Any], setup: dict[str, Any], finals: Any, unembed: Callable[..., Any]) -> dict[str, Any]:
    """Log-probabilities of the scored tokens, and KL divergences at them. Logits exist a block at a time."""
    if not job["pairs"]:
        return {"logprobs": score_tokens(job, setup, finals, unembed), "divergences": []}
    logprobs = [torch.zeros(len(targets)) for targets in job["targets"]]
    divergences = [torch.zeros(len(job["targets"][first])) for first, _ in job["pairs"]]
    followers: dict[int, list[tuple[int, int]]] = {}
    for number, (first, second) in enumerate(job["pairs"]):
        followers.setdefault(first, []).append((number, second))
    done_as_follower = {second for _, second in job["pairs"]} - set(followers)

    def distribution(prompt: int, block: slice) -> Any:
        logits = unembed(finals[job["score_rows"][prompt][block].to(finals.device)][None])[0]
        values = finish_logits(logits, setup).log_softmax(-1)
        targets = job["targets"][prompt][block].to(values.device)
        logprobs[prompt][block] = values.gather(1, targets[:, None])[:, 0].cpu()
        return values

    for prompt, targets in enumerate(job["targets"]):
        for start in range(0, 0 if prompt in done_as_follower else len(targets), 64):
            block = slice(start, start + 64)
            p = distribution(prompt, block)
            for number, second in followers.get(prompt, []):
                divergences[number][block] = (p.exp() * (p - distribution(second, block))).sum(-1).cpu()
    return {"logprobs": logprobs, "divergences": divergences}


def score_tokens(job: dict[str, Any], setup: dict[str, Any], finals: Any, unembed: Callable[..., Any]) -> list[Any]:
    """Log-probabilities alone, for which a node that several prompts share needs its logits once."""
    rows, targets = torch.cat(job["score_rows"]), torch.cat(job["targets"])
    logprobs = torch.zeros(len(rows))
    for start in range(0, len(job["score_nodes"]), 64):
        values = finish_logits(unembed(finals[None, start : start + 64])[0], setup).log_softmax(-1)
        inside = (rows >= start) & (rows < start + 64)
        logprobs[inside] = values[rows[inside] - start, targets[inside]].cpu()
    return [part.clone() for part in logprobs.split([len(some) for some in job["targets"]])]


def finish_logits(raw: Any, setup: dict[str, Any]) -> Any:
    """What a model does to its output layer's values. The self-check compares this with its own logits."""
    logits = raw.float() * setup["logit_scale"]
    cap = setup["logit_cap"]
    return torch.tanh(logits / cap) * cap if cap else logits


def force_sample(raw: Any, setup: dict[str, Any], temperature: float, draws: Any) -> Any:
    """Output-layer values that make greedy decoding take a sampled token, given a uniform draw a row.

    The draws come from the caller, so that a prompt's sample depends on neither its batch nor the back end.
    """
    cumulative = (finish_logits(raw[:, -1], setup) / temperature).softmax(-1).cumsum(-1)
    chosen = (cumulative < draws.to(raw.device)[:, None] * cumulative[:, -1:]).sum(-1)
    forced = torch.zeros_like(raw)
    forced[torch.arange(len(raw)), -1, chosen] = 1.0
    return forced


def primary(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output
