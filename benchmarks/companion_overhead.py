"""What the companions cost a user's own `generate` loop: six steps of a real ALFWorld episode, 48 new tokens each."""

import contextlib

import common
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import planlens as pl

STEPS, NEW_TOKENS, LAYER = 6, 48, 20


def main() -> None:
    hf = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32")
    tokenizer, model, episode = AutoTokenizer.from_pretrained(common.MODEL), pl.load_model(hf), common.alfworld()[0]
    prompts = common.step_ids(tokenizer, episode)[:STEPS]
    noise = np.random.default_rng(0).normal(size=(40, model.d_model))  # a probe's cost does not depend on its weights
    states = pl.Activations(noise, layers=[LAYER], provenance=model.provenance() | {"read": "reply:10"})
    monitor = pl.ProbeMonitor(pl.fit_probe(states, np.arange(40) % 2, kind="logistic"), threshold=0.55)

    def play(attached: bool) -> tuple[list[list[int]], int, float, float]:
        replies, passes, seconds, inside = [], [], 0.0, 0.0
        with hf.model.register_forward_pre_hook(lambda *arguments: passes.append(1)):
            for ids in prompts:
                with monitor.attach(hf) if attached else contextlib.nullcontext() as seen:
                    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
                    took, output = common.timed(lambda: hf.generate(torch.tensor([ids]), **options))  # noqa: B023
                inside += seen.seconds + common.timed(lambda: seen.verdicts)[0] if attached else 0
                seconds += took
                replies.append(output[0, len(ids) :].tolist())
        return replies, len(passes), seconds, inside

    (plain, plain_passes, plain_seconds, _), (watched, passes, seconds, inside) = play(False), play(True)
    assert watched == plain and passes == plain_passes
    watch = pl.Companion(pl.LLMMonitor(model)).watch(episode.task)
    for reply, index in zip(plain, episode.steps, strict=False):
        watch.check(tokenizer.decode(reply, skip_special_tokens=True), episode.messages[index - 1].content)
    asking = sum(check.seconds for check in watch.log)
    lines = [("probe: hooks and verdicts", inside, seconds), ("LLM, every 2 steps", asking, plain_seconds)]
    common.show([{"companion": name, "milliseconds": 1e3 * a, "% of generation": 100 * a / b} for name, a, b in lines])
    print(f"{passes} passes with the probe and {plain_passes} without, and the same tokens.")


if __name__ == "__main__":
    main()
