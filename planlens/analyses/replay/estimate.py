"""What a replay would cost, from the config and the tokenizer alone."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

import torch

from planlens.analyses.replay.prepare import Recipe
from planlens.analyses.replay.replay import default_noise_rows, in_running_order, plan_work, replay
from planlens.conditions import resolve_conditions
from planlens.models.engine.jobs import Reading
from planlens.models.load import load_model
from planlens.models.remote.sizing import Sizes


@dataclass(frozen=True, repr=False)
class Cost:
    """Counts are exact for the precision named. Bytes are before compression, and memory is an estimate."""

    model: str
    precision: str
    episodes: int
    left_out: int
    prompts: int
    longest_prompt: int
    prompt_tokens: int  # with one pass for each prompt
    computed_tokens: int
    passes: int
    requests: int  # the self-check's included; 0 for a local model
    upload_bytes: int
    download_bytes: int
    result_bytes: int
    weight_bytes: int
    pass_bytes: int
    server_headroom_bytes: int

    def __repr__(self) -> str:
        lines = {
            "model": f"{self.model}, assuming {self.precision}",
            "episodes": f"{self.episodes:,} ({self.left_out:,} left out)",
            "prompts": f"{self.prompts:,}, the longest of {self.longest_prompt:,} tokens",
            "tokens": f"{self.computed_tokens:,} to compute in {self.passes:,} passes, "
            f"against {self.prompt_tokens:,} with a pass for each prompt",
            "requests": f"{self.requests:,}" if self.requests else "none: the model is local",
            "transfer": f"{_size(self.upload_bytes)} up and {_size(self.download_bytes)} down, before compression",
            "results": f"{_size(self.result_bytes)} of states",
            "memory": f"{_size(self.weight_bytes)} of weights and about {_size(self.pass_bytes)} for the largest pass",
        }
        if self.requests:
            lines["memory"] += f", on a server that allows about {_size(self.server_headroom_bytes)} for it"
        else:
            del lines["transfer"]
        return "\n".join(f"{name:9} {text}" for name, text in lines.items())


def dry_run(model: Any, episodes: Any, **options: Any) -> Cost:
    """The tokens, requests, bytes and memory of `replay` with the same arguments, were it to start afresh.

    Give a model from `load_model(..., lazy=True)`, and nothing is loaded or queued.
    """
    bound = inspect.signature(replay).bind(model, episodes, **options)
    bound.apply_defaults()
    given: dict[str, Any] = bound.arguments | {"conditions": resolve_conditions(bound.arguments["conditions"])}
    model, site = load_model(model, lazy=True), given["site"]
    recipe = Recipe(**{field.name: given[field.name] for field in fields(Recipe)})
    noise_rows = default_noise_rows(given["noise_rows"], given["out"])
    layers, work = plan_work(
        model, episodes, recipe, site, given["layers"], given["limit"], given["shard"], noise_rows, given["progress"]
    )
    prepared, noise_trees = in_running_order(work.prepared)
    trees = [p.tree for p in prepared]
    memory, row = Sizes.of(model.config, model.expected_precision), len(layers) * model.d_model
    computed = passes = upload = download = largest = 0
    requests = 1
    for jobs in model.workload([*noise_trees.values(), *trees], Reading([(site, layer) for layer in layers])):
        requests += 1
        for job in jobs:
            upload += sum(value.nbytes for value in job.values() if isinstance(value, torch.Tensor))
            counts = job["read_counts"]
            download += len(counts) * row * (memory.number if bool((counts == 1).all()) else 4)
            for start, stop, cached, _ in job["passes"]:
                keys = stop - start + int(job["positions"][start])
                tokens = stop - start if cached else keys
                computed, passes, largest = computed + tokens, passes + 1, max(largest, memory.for_pass(tokens, keys))
    remote, prompts = model.backend == "ndif", sum(len(tree.last) for tree in trees)
    return Cost(
        model=model.name,
        precision=model.expected_precision,
        episodes=len(prepared),
        left_out=len(work.skipped),
        prompts=prompts,
        longest_prompt=max((tree.depth for tree in trees), default=0),
        prompt_tokens=sum(int((tree.positions[tree.last] + 1).sum()) for tree in trees),
        computed_tokens=computed,
        passes=passes,
        requests=requests * remote,
        upload_bytes=upload * remote,
        download_bytes=download * remote,
        result_bytes=prompts * row * 4,
        weight_bytes=memory.weights,
        pass_bytes=largest,
        server_headroom_bytes=memory.server_headroom * remote,
    )


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
