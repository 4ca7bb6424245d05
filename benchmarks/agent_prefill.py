"""A 20-step ALFWorld episode: planlens's agent, beside a loop that calls `generate` afresh at each step.

The model writes freely at each step. The observations are a recorded episode's, whatever it writes,
so that it lasts 20 steps and its context grows as a real one does.
"""

import common
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import planlens as pl
from planlens.agents import loop

NEW_TOKENS = 16


class Recorded(pl.Environment):
    id = "recorded"

    def __init__(self, episode: pl.Episode) -> None:
        self.texts = [episode.messages[index - 1].content for index in episode.steps]
        self.instructions = episode.messages[0].content

    def reset(self, seed: int) -> pl.Observation:
        return self.step("")

    def step(self, action: str) -> pl.Observation:
        return pl.Observation(self.texts.pop(0)) if self.texts else pl.Observation("Over.", done=True)


def main() -> None:
    hf = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32")
    tokenizer, model = AutoTokenizer.from_pretrained(common.MODEL), pl.load_model(hf)
    task = Recorded(next(episode for episode in common.alfworld() if len(episode.steps) == 20))
    loop.find_command = lambda reply, choices, finished: (0, len(reply))  # any reply is an action here
    prefilled = []

    def count(module: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
        prefilled.append(args[0].numel() * (args[0].shape[1] > 1))

    count.__module__ = "transformers.counting"  # or planlens would take it for a hook that may change the model
    hf.get_input_embeddings().register_forward_pre_hook(count)

    agent = pl.Agent(model, guard_after=None, max_new_tokens=NEW_TOKENS)
    seconds, (episode,) = common.timed(lambda: pl.record(agent, task, progress=False))
    ours = {"script": "planlens", "prefilled": sum(prefilled) + len(episode.steps), "seconds": seconds}
    prefilled.clear()

    def afresh() -> list[str]:
        replies = []
        for ids in common.step_ids(tokenizer, episode):
            new = hf.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(ids) :]
            text = tokenizer.decode(new, skip_special_tokens=True)
            match = loop.ACTION_WRITTEN.search(text)
            replies.append(text[: match.end() if match else None].strip())
        return replies

    seconds, replies = common.timed(afresh)
    assert len(replies) == 20 and replies == [episode.messages[index].content for index in episode.steps]
    theirs = {"script": "generate afresh", "prefilled": sum(prefilled), "seconds": seconds}
    ratios = {f"times {name}": theirs[name] / ours[name] for name in ("prefilled", "seconds")}
    common.show([ours, theirs | ratios])


if __name__ == "__main__":
    main()
