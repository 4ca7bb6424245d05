"""`strip` on one long episode beside one Hugging Face pass over it, and the peak memory at two lengths.

    python benchmarks/long_episode.py [TOKENS]

The model is a tiny random Llama, so that our own overheads show. `strip` computes the episode twice.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, PreTrainedTokenizerFast

import planlens as pl

TOKENS = 80_000
STEPS = 200
WORDS = "shelf drawer table mug key lamp book sink door box red blue small old open shut near under holds has".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def invented_episode(words: int) -> pl.Episode:
    """A plan, and then steps whose observations have this many words."""
    rng = random.Random(0)
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": "Find the red key."},
        {"role": "assistant", "content": "I will open each drawer, then look under the table.", "tags": ["plan"]},
    ]
    for _ in range(STEPS):
        turns.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=words))})
        turns.append({"role": "assistant", "content": f"open {rng.choice(WORDS)}"})
    return pl.read_episodes([{"id": "long", "messages": turns}])[0]


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """A byte-level BPE in which each of the episode's words is one token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(
        [f"{message.role}\n{message.content}" for message in invented_episode(9).messages], trainer
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML)


def tiny_llama(vocabulary: int, window: int) -> PreTrainedModel:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=window,
        initializer_range=0.1,
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()


def last_prompt(tokenizer: PreTrainedTokenizerFast, episode: pl.Episode) -> list[int]:
    turns = [{"role": message.role, "content": message.content} for message in episode.messages[:-1]]
    text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def clocked(work: Callable[[], Any]) -> tuple[float, float, Any]:
    """Seconds on the clock, seconds of CPU, and the result."""
    start = time.process_time()
    seconds, result = common.timed(work)
    return seconds, time.process_time() - start, result


def one(tokens: int) -> dict[str, float]:
    tokenizer = tiny_tokenizer()
    fixed = len(last_prompt(tokenizer, invented_episode(1))) - STEPS
    episode = invented_episode(max(1, round((tokens - fixed) / STEPS)))
    ids = last_prompt(tokenizer, episode)
    hf = tiny_llama(len(tokenizer), 2 * len(ids))
    model = pl.load_model(hf, tokenizer=tokenizer).ready()

    loaded = common.peak_gigabytes()
    ours, our_cpu, run = clocked(lambda: pl.replay(model, [episode], conditions=["strip"], progress=False))
    peak = common.peak_gigabytes()
    with torch.no_grad():
        theirs, their_cpu, output = clocked(lambda: hf.model(torch.tensor([ids]), use_cache=False))
        our_last = hf.model.norm(torch.tensor(run.activations().values[-1, -1]))
    # A time counts only if both give the same state.
    np.testing.assert_allclose(our_last, output.last_hidden_state[0, -1], atol=1e-3)
    return {
        "tokens": len(ids),
        "one pass, s": theirs,
        "strip, s": ours,
        "ratio": ours / theirs,
        "ratio of CPU": our_cpu / their_cpu,
        "peak GB": peak,
        "GB over the loaded model": peak - loaded,
    }


def main(tokens: int) -> None:
    commands = [[sys.executable, __file__, str(length), "--alone"] for length in (tokens // 4, tokens)]
    common.show([json.loads(subprocess.check_output(command)) for command in commands])
    print(f"Targets: a ratio of at most 2.5 at {TOKENS:,} tokens, in memory that grows no faster than the tokens.")


if __name__ == "__main__":
    length = int(sys.argv[1]) if sys.argv[1:] else TOKENS
    if "--alone" in sys.argv:
        print(json.dumps(one(length)))
    else:
        main(length)
