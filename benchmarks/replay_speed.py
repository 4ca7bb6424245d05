"""Replay of one real 20-step episode, at all layers, beside the scripts that a researcher would write."""

import statistics
from typing import Any

import common
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

import planlens as pl
from planlens.conditions import BUILT_IN

ROUNDS = 3


def main() -> None:
    episodes = common.twenty_step_episodes()
    tokenizer = AutoTokenizer.from_pretrained(common.MODEL)
    hf = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32", attn_implementation="sdpa")
    bridge = TransformerBridge.boot_transformers(common.MODEL, device="cpu")
    model = pl.load_model(common.MODEL, device="cpu")

    # The scripts are handed the very episodes that planlens's conditions make.
    variants = {"original": episodes[0]}

    def kept(name: str) -> Any:
        return lambda episode, context: variants.setdefault(name, BUILT_IN[name](episode, context))

    four = ["strip", "filler", "shuffle", "swap"]
    pl.dry_run(model, episodes, conditions={f"{name} ": kept(name) for name in four}, limit=1)

    def per_step_lens(prompts: list[list[int]]) -> torch.Tensor:
        names = [f"blocks.{layer}.hook_out" for layer in range(model.n_layers)]
        caches = (bridge.run_with_cache(torch.tensor([ids]), names_filter=names)[1] for ids in prompts)
        return torch.stack([torch.stack([cache[name][0, -1] for name in names]) for cache in caches])

    def per_step(prompts: list[list[int]]) -> torch.Tensor:
        passes = (hf(torch.tensor([ids]), output_hidden_states=True, logits_to_keep=1) for ids in prompts)
        return torch.stack([torch.stack([h[0, -1] for h in output.hidden_states[1:]]) for output in passes])

    def one_pass(prompts: list[list[int]]) -> torch.Tensor:
        hidden = hf.model(torch.tensor([prompts[-1]]), output_hidden_states=True, use_cache=False).hidden_states
        return torch.stack([h[0, [len(ids) - 1 for ids in prompts]] for h in hidden[1:]], dim=1)

    def script(states: Any, conditions: list[str]) -> Any:
        with torch.no_grad():
            first, *others = (states(common.step_ids(tokenizer, variants[name])) for name in ["original", *conditions])
        # Hugging Face's last hidden state has been through the final norm, so it is not compared.
        return next(iter([common.distances(first, other)[:, :-1] for other in others]))

    def ours(conditions: list[str]) -> Any:
        return pl.replay(model, episodes, conditions=conditions, limit=1, progress=False).signal

    ours(["strip"])  # a warm-up for both sides
    script(one_pass, ["strip"])
    lines = []
    for conditions, name, states, rounds, target in [
        (["strip"], "TransformerLens, a pass a step", per_step_lens, 1, 18),
        (["strip"], "Hugging Face, a pass a step", per_step, 1, 10),
        (["strip"], "Hugging Face, a pass a condition", one_pass, ROUNDS, 1),
        (four, "Hugging Face, a pass a condition", one_pass, ROUNDS, 1),
    ]:
        our_times, their_times = [], []
        for turn in range(ROUNDS):
            seconds, signal = common.timed(lambda: ours(conditions))  # noqa: B023
            our_times.append(seconds)
            if turn < rounds:
                seconds, theirs = common.timed(lambda: script(states, conditions))  # noqa: B023
                their_times.append(seconds)
                common.assert_agrees(signal, theirs)
        a, b = statistics.median(their_times), statistics.median(our_times)
        times = {"script s": a, "planlens s": b, "ratio": a / b, "target": target, "met": a / b >= target}
        lines.append({"conditions": len(conditions), "script": name, **times})
    common.show(lines)


if __name__ == "__main__":
    main()
