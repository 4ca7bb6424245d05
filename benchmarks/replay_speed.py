"""Replay of one real 20-step episode at all layers, beside the scripts that a researcher would write and the floor.

Each script's distances are checked against planlens's. A script that makes a pass for each step is timed on every
fourth step, and scaled by tokens.
"""

import statistics
from collections.abc import Callable
from typing import Any

import common
import nnsight
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

import planlens as pl
from planlens.conditions import BUILT_IN
from planlens.models.cpu import tuned_cpu

ROUNDS, STRIDE = 3, 4
FOUR = ["strip", "filler", "shuffle", "swap"]
Prompts = list[list[int]]


def scripts(hf: Any, tokenizer: Any) -> dict[str, tuple[Callable[[Prompts], torch.Tensor], bool]]:
    """Each script, which gives states as [step, layer, width], and whether it makes a pass for each step."""
    bridge = TransformerBridge.boot_transformers(common.MODEL, device="cpu")
    own = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32", attn_implementation="sdpa")
    traced = nnsight.TransformersModel(own, task="text-generation", tokenizer=tokenizer)
    names = [f"blocks.{layer}.hook_out" for layer in range(len(hf.model.layers))]

    def lens(ids: list[int], rows: list[int], **options: Any) -> torch.Tensor:
        cache = bridge.run_with_cache(torch.tensor([ids]), names_filter=names, **options)[1]
        return torch.stack([cache[name][0, rows] for name in names], dim=1)

    def trace(ids: list[int], rows: list[int], **options: Any) -> torch.Tensor:
        with traced.trace(input_ids=torch.tensor([ids]), **options):
            states = nnsight.save([block.output[0, rows] for block in traced.model.layers])
        return torch.stack(list(states), dim=1)

    def plain(ids: list[int], rows: list[int], **options: Any) -> torch.Tensor:
        hidden = hf(torch.tensor([ids]), output_hidden_states=True, **options | {"logits_to_keep": 1}).hidden_states
        return torch.stack([h[0, rows] for h in hidden[1:]], dim=1)

    found: dict[str, tuple[Callable[[Prompts], torch.Tensor], bool]] = {}
    for name, read in [("TransformerLens", lens), ("nnsight", trace), ("Hugging Face", plain)]:
        lean = {"logits_to_keep": 1, "use_cache": False}
        found[f"{name}, a pass a step"] = (lambda p, read=read: torch.cat([read(ids, [-1]) for ids in p]), True)
        found[f"{name}, a pass a condition"] = (
            lambda p, read=read, lean=lean: read(p[-1], [len(ids) - 1 for ids in p], **lean),
            False,
        )
    return found


def floor(hf: Any, length: int) -> Callable[[], None]:
    """The blocks' weight multiplications and fused attention, alone, for one sequence."""
    layers = [module for module in hf.model.layers.modules() if isinstance(module, torch.nn.Linear)]
    inputs = {layer.in_features: torch.randn(length, layer.in_features) for layer in layers}
    config = hf.config
    q, k = (
        torch.randn(1, heads, length, config.head_dim)
        for heads in (config.num_attention_heads, config.num_key_value_heads)
    )

    def work() -> None:
        with tuned_cpu():  # the same matrix library as planlens uses
            for layer in layers:
                layer(inputs[layer.in_features])
        for _ in hf.model.layers:
            torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    return work


@torch.no_grad()
def main() -> None:
    episodes, tokenizer = common.twenty_step_episodes(), AutoTokenizer.from_pretrained(common.MODEL)
    hf = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32", attn_implementation="sdpa")
    models = {dtype: pl.load_model(common.MODEL, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16")}

    # The scripts are handed the very episodes that planlens's conditions make.
    variants = {"original": episodes[0]}

    def kept(name: str) -> Any:
        return lambda episode, context: variants.setdefault(name, BUILT_IN[name](episode, context))

    cost = pl.dry_run(models["float32"], episodes, conditions={f"{name} ": kept(name) for name in FOUR}, limit=1)
    prompts = [common.step_ids(tokenizer, episode) for episode in variants.values()]
    longest, signals = prompts[0][-1], {}

    def ours(dtype: str) -> None:
        signals[dtype] = pl.replay(models[dtype], episodes, limit=1, progress=False).signal

    def script(states: Any, stride: int) -> None:
        first, stripped, *_ = (states(some[stride - 1 :: stride]) for some in prompts[: 2 if stride > 1 else None])
        signal = signals["float32"][signals["float32"]["step"] % stride == stride - 1]
        common.assert_agrees(signal, common.distances(first, stripped)[:, :-1])  # Hugging Face's last state is normed

    per_token = cost.computed_tokens / len(longest)
    sampled = sum(len(ids) for some in prompts for ids in some) / sum(
        len(ids) for some in prompts[:2] for ids in some[STRIDE - 1 :: STRIDE]
    )
    work: dict[str, tuple[Callable[[], Any], float, int]] = {
        "planlens": (lambda: ours("float32"), 1, ROUNDS),
        "planlens, bfloat16": (lambda: ours("bfloat16"), 1, ROUNDS),
        "a bare pass, for the distinct tokens": (
            lambda: hf.model(torch.tensor([longest]), use_cache=False),
            per_token,
            ROUNDS,
        ),
        "the floor, for the distinct tokens": (floor(hf, len(longest)), per_token, ROUNDS),
    }
    for name, (states, each_step) in scripts(hf, tokenizer).items():
        rounds = ROUNDS if name == "Hugging Face, a pass a condition" else 1
        work[name] = (lambda s=states, n=STRIDE if each_step else 1: script(s, n), sampled if each_step else 1, rounds)
    times: dict[str, list[float]] = {name: [] for name in work}
    ours("float32")  # a warm-up
    for turn in range(ROUNDS):
        for name, (run, scale, rounds) in work.items():
            times[name] += [common.timed(run)[0] * scale] if turn < rounds else []
    seconds = {name: statistics.median(values) for name, values in times.items()}
    common.show(
        [
            {"": name, "seconds": value, "times planlens's": value / seconds["planlens"]}
            for name, value in seconds.items()
        ]
    )
    a, b = (
        signal.query("offset >= 1").groupby(["condition", "step"])["distance"].mean() for signal in signals.values()
    )
    errors = (b / a - 1).abs()
    print(f"{cost.computed_tokens} distinct tokens.")
    print(f"bfloat16 moves a step's mean distance by a median of {errors.median():.1%}, at most {errors.max():.1%}.")


if __name__ == "__main__":
    main()
