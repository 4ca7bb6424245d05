"""The nnsight traces. They run here for a local model, and on the server for a remote one.

This file's source is sent to the NDIF server, under the same rules as `kernel`. The server may run it in
a sandbox that holds no weights and passes copies, so: call modules and never read their weights, take
the cache from the model's output, and skip later blocks where a local run would stop.
"""

from __future__ import annotations

from typing import Any

import nnsight
import torch

from planlens.models.kernel import finish_logits, force_sample, primary, run_job, score_job


def read(model: Any, jobs: list[dict[str, Any]], setup: dict[str, Any]) -> dict[str, Any]:
    """The results of the jobs. States that are not means keep the model's precision, which halves a download."""
    setup = {**setup, **describe(model, setup)}
    results = []
    for job in jobs:
        result = run_job(job, setup, forward_of(model, job, setup))[0]
        finals = result.pop("finals")
        if finals is None:
            result.update(score_job(job, setup, finals, primary))
        else:
            with model.trace(input_ids=job["tokens"][None, :1], use_cache=False):
                scores = nnsight.save(score_job(job, setup, finals, find(model, setup["unembed"])))
            result.update(scores)
        if bool((job["read_counts"] == 1).all()):
            narrow = [state.to(setup["dtype"]) for state in result["states"]]
            if all(torch.equal(a.float(), b) for a, b in zip(narrow, result["states"], strict=True)):
                result["states"] = narrow
        results.append(result)
    return {"results": results, "dtype": str(setup["dtype"]), "sandboxed": setup["sandboxed"]}


def describe(model: Any, setup: dict[str, Any]) -> dict[str, Any]:
    """The precision and the first device, which on a server only a pass can tell."""
    with model.trace(input_ids=torch.ones(1, 1, dtype=torch.long), use_cache=False):
        embedded = find(model, setup["embed"]).output
        found = nnsight.save({"dtype": embedded.dtype, "device": str(embedded.device)})
    return {**found, "sandboxed": find(model, setup["embed"]).weight.is_meta}


def forward_of(model: Any, job: dict[str, Any], setup: dict[str, Any]) -> Any:
    scoring = job["every_block"]
    taps, last = setup["taps"], None if scoring else setup["last_block"]

    def forward(step: dict[str, Any], inputs: dict[str, Any]) -> Any:
        if not (inputs["use_cache"] and taps[:1] == [(f"{setup['blocks']}.0", "input")]):
            return one_pass(model, setup, step, inputs, taps, last, scoring)
        # In the sandbox, reading a block's input hands that block a copy of the cache, and its keys are lost.
        # The embedding does not depend on earlier tokens, so it gets a pass of its own through one block.
        alone = {key: inputs[key] for key in ("input_ids", "position_ids", *setup["forward_options"])}
        embedded = one_pass(
            model, setup, {**step, "keeps_cache": False}, {**alone, "use_cache": False}, taps[:1], 0, False
        )
        states, final, cache = one_pass(model, setup, step, inputs, taps[1:], last, scoring)
        return embedded[0] + states, final, cache

    return forward


def one_pass(
    model: Any,
    setup: dict[str, Any],
    step: dict[str, Any],
    inputs: dict[str, Any],
    taps: list[tuple[str, str]],
    last: int | None,
    scoring: bool,
) -> Any:
    """Read the taps, and skip the blocks after `last`."""
    blocks = find(model, setup["blocks"])
    # nnsight cannot take a mask for each kind of layer, so those are handed to the decoder itself.
    masks = inputs["attention_mask"] if isinstance(inputs.get("attention_mask"), dict) else None
    if masks is not None:
        inputs = {**inputs, "attention_mask": masks["full_attention"]}
    with model.trace(**inputs):
        seen = nnsight.save({"states": [], "final": None, "cache": None})
        if masks is not None:
            decoder = find(model, setup["blocks"].rpartition(".")[0])
            arguments, keywords = decoder.inputs
            decoder.inputs = (arguments, {**keywords, "attention_mask": masks})
        for path, side in taps:
            value = getattr(find(model, path), side)
            seen["states"].append(primary(value)[0, step["picks"]])
        if scoring:
            if taps[-1:] != [(setup["final_norm"], "output")]:
                value = find(model, setup["final_norm"]).output
            seen["final"] = value[0, step["score_picks"]]
        elif last is not None:
            if taps[-1:] != [(f"{setup['blocks']}.{last}", "output")]:
                value = blocks[last].output
            for later in range(last + 1, len(blocks)):
                blocks[later].skip(value)
        if step["keeps_cache"]:
            seen["cache"] = model.output.past_key_values
    return seen["states"], seen["final"], seen["cache"]


def check(model: Any, jobs: list[dict[str, Any]], setup: dict[str, Any]) -> dict[str, Any]:
    """`read`, and one position's logits as the kernel makes them beside the model's own."""
    answer = read(model, jobs, setup)
    with model.trace(input_ids=jobs[0]["tokens"][None, :3], use_cache=False):
        final = find(model, setup["final_norm"]).output
        ours = finish_logits(find(model, setup["unembed"])(final), setup)
        logits = nnsight.save([ours[0, -1].cpu().clone(), model.output.logits[0, -1].cpu().clone()])
    return {**answer, "logits": list(logits)}


def generate(model: Any, batches: list[dict[str, Any]], setup: dict[str, Any]) -> dict[str, Any]:
    outputs, unembed, temperature = [], find(model, setup["unembed"]), setup["temperature"]
    for batch in batches:
        with model.generate(**setup["options"]) as tracer:
            with tracer.invoke(input_ids=batch["ids"], attention_mask=batch["mask"]):
                if temperature:
                    for step in tracer.iter[:]:
                        raw = unembed.output
                        unembed.output = force_sample(raw, setup, temperature, batch["draws"][:, step])
            with tracer.invoke():  # its own invoke, which an early end of sequence does not lose
                ids = nnsight.save(tracer.result)
        outputs.append(ids.cpu())
    return {"results": outputs}


def find(model: Any, path: str) -> Any:
    for name in path.split("."):
        model = model[int(name)] if name.isdigit() else getattr(model, name)
    return model
