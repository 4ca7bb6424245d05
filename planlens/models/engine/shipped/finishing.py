"""From states to scores, samples and writes. It is sent to the NDIF server, under the same rules as `kernel`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def finish_job(job: dict[str, Any], setup: dict[str, Any], result: dict[str, Any], module: Callable[..., Any]) -> Any:
    """The result with what needs the model's own modules, which `module(path)` gives, in place of the final states."""
    done = {"states": result["states"], "extras": result["extras"]}
    if job["writes"]:
        done["extras"] = {**done["extras"], **writes(job, setup, done["states"], module)}
    if job["writes"] or job["spans"]:
        done["states"] = []
    unembed = module(setup["unembed"]) if len(job["score_nodes"]) else module
    return {**done, **score_job(job, setup, result["finals"], unembed)}


def writes(job: dict[str, Any], setup: dict[str, Any], states: list[Any], module: Callable[..., Any]) -> Any:
    """What each part adds to the last tap's state, along `job["onto"]` or along each pair's difference.

    The columns of `writes[row, layer]` are the heads, the projection's bias and the MLP.
    """
    at, target, count = dict(zip(job["taps"], states, strict=True)), states[-1], setup["heads"]
    onto = torch.zeros_like(target) if job["onto"] is None else job["onto"].expand_as(target)
    for a, b in job["pairs"] if job["onto"] is None else ():
        onto[[a, b]] = torch.nn.functional.normalize(target[a] - target[b], dim=0)
    rebuilt, layers = states[0].clone(), []
    for layer in range(job["taps"][-1][1] + 1):
        z, attention, mlp = at["heads", layer], at["attn_out", layer], at["mlp_out", layer]
        alone = torch.eye(count + 1, count).repeat_interleave(z.shape[1] // count, 1)  # each head, and then none
        project, gain, lines = module(setup["places"]["heads", layer][0]), None, []
        if setup["normed"]:
            ones = torch.ones(1, 1, target.shape[1], dtype=setup["dtype"], device=setup["device"])
            gain = module(setup["places"]["attn_out", layer][0])(ones).float().cpu()
        for rows in torch.arange(len(z)).split(max(1, 2048 // count)):
            parts = project((z[rows, None] * alone).to(setup["device"], setup["dtype"])).float().cpu()
            parts[:, :count] -= parts[:, count:]
            if gain is not None:  # an RMS norm is a gain for each feature, times a scale for each row
                whole = (parts * gain).sum(1)
                scale = (attention[rows] * whole).sum(-1) / (whole * whole).sum(-1).clamp(min=1e-30)
                parts = parts * gain * scale[:, None, None]
            parts = torch.cat([parts, mlp[rows, None]], 1)
            rebuilt[rows] += parts.sum(1)
            lines.append((parts * onto[rows, None]).sum(-1))
        layers.append(torch.cat(lines))
    return {
        "writes": torch.stack(layers, 1),
        "embed": (states[0] * onto).sum(-1),
        "total": (target * onto).sum(-1),
        "error": (rebuilt - target).norm(dim=-1) / target.norm(dim=-1),
    }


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
    if not temperature:
        return raw
    cumulative = (finish_logits(raw[:, -1], setup) / temperature).softmax(-1).cumsum(-1)
    chosen = (cumulative < draws.to(raw.device)[:, None] * cumulative[:, -1:]).sum(-1)
    forced = torch.zeros_like(raw)
    forced[torch.arange(len(raw)), -1, chosen] = 1.0
    return forced
