"""CUDA beside the CPU for every primitive, and replay beside two scripts on a random model of Llama 3 8B's shape.

    python benchmarks/gpu_check.py [--rehearse]

It needs no network, and a card of 24 GB. `--rehearse` runs the same steps on a CPU, with a small model.
"""

import copy
import sys
import warnings
from typing import Any

import common
import numpy as np
import torch
from every_primitive import uses
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import planlens as pl

SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 1024}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EIGHT_B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
EIGHT_B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}  # as a share of the norm of the CPU's result
ROUNDS = 3


def trained_tokenizer(episodes: list[pl.Episode]) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SMALL["vocab_size"],
        special_tokens=["<start>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator((message.content for episode in episodes for message in episode.messages), trainer)
    core.add_tokens([f"<unused {number}>" for number in range(SMALL["vocab_size"] - core.get_vocab_size())])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def random_model(sizes: dict[str, int], precision: str, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        config = LlamaConfig(max_position_embeddings=8192, **sizes)
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, precision)).eval()


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float)))


def disagreements(tokenizer: Any, precision: str, device: str) -> list[str]:
    """Prints each primitive's error against the CPU, and gives those beyond the tolerance."""
    hf = random_model(SMALL, precision, "cpu")
    ids = np.random.default_rng(0).integers(3, SMALL["vocab_size"], 80).tolist()
    prompts = [ids[:50], ids[:20] + ids[50:]]
    on_cpu, on_card = (
        uses(pl.load_model(copy.deepcopy(hf).to(place), tokenizer=tokenizer), prompts) for place in ("cpu", device)
    )
    failed = []
    for name, use in on_card.items():
        error = relative_error(use(), on_cpu[name]())
        # In bfloat16 one rounding can choose another token, and then every later token differs.
        is_judged = precision == "float32" or not name.startswith("generate")
        verdict = "not judged" if not is_judged else "agrees" if error <= TOLERANCE[precision] else "DIFFERS"
        print(f"{precision:9} {name:30} {error:.1e}  {verdict}", flush=True)
        if verdict == "DIFFERS":
            failed.append(f"{name} in {precision}")
    return failed


@torch.no_grad()
def time_replay(hf: Any, tokenizer: Any, episodes: list[pl.Episode]) -> None:
    model = pl.load_model(hf, tokenizer=tokenizer)
    pairs = [[common.step_ids(tokenizer, one) for one in (episode, episode.without_plan())] for episode in episodes]

    def states(ids: list[int], rows: list[int]) -> torch.Tensor:
        tokens = torch.tensor([ids], device=hf.device)
        hidden = hf.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        return torch.stack([layer[0, rows] for layer in hidden[1:-1]], dim=1).cpu()  # the last one is normed

    def each_step(steps: list[list[int]]) -> torch.Tensor:
        return torch.cat([states(ids, [-1]) for ids in steps])

    def each_condition(steps: list[list[int]]) -> torch.Tensor:
        return states(steps[-1], [len(ids) - 1 for ids in steps])

    def script(read: Any) -> float:
        return float(np.concatenate([common.distances(read(a), read(b)) for a, b in pairs]).mean())

    def ours() -> float:
        signal = pl.replay(model, episodes, conditions=["strip"], progress=False).signal
        return float(signal.loc[signal["layer"] < model.n_layers - 1, "distance"].mean())

    ways = {
        "planlens": ours,
        "Hugging Face, a pass a step": lambda: script(each_step),
        "Hugging Face, a pass a condition": lambda: script(each_condition),
    }
    lines: list[dict[str, Any]] = []
    for name, work in ways.items():
        distance = work()  # also a warm-up; every way ends by copying to the CPU, which waits for the card
        seconds = float(np.median([common.timed(work)[0] for _ in range(ROUNDS)]))
        print(f"{name}: {seconds:.2f} s, mean distance {distance:.4g}", flush=True)
        lines.append({"way": name, "seconds": seconds, "distance": distance})
    ours_line = lines[0].copy()
    for line in lines:  # a time counts only if the distances are the same
        np.testing.assert_allclose(line.pop("distance"), ours_line["distance"], rtol=0.05)
        line["times planlens's"] = line["seconds"] / ours_line["seconds"]
    common.show(lines)


def main(rehearse: bool) -> None:
    if not rehearse and not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device, so nothing was checked. To try the steps on a CPU, add --rehearse.")
    warnings.simplefilter("once")
    device = "cpu" if rehearse else "cuda"
    print("A rehearsal: the CPU is compared with itself." if rehearse else torch.cuda.get_device_name(), flush=True)
    episodes = pl.example_episodes(1 if rehearse else 6)
    tokenizer = trained_tokenizer(episodes)
    failed = [name for precision in TOLERANCE for name in disagreements(tokenizer, precision, device)]
    hf = random_model(SMALL, "float32", device) if rehearse else random_model(EIGHT_B, "bfloat16", device)
    time_replay(hf, tokenizer, episodes)
    if failed:
        sys.exit(f"These differ from the CPU: {', '.join(failed)}.")


if __name__ == "__main__":
    main("--rehearse" in sys.argv)
