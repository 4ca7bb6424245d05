"""Our estimate beside ContextCite, AT2, mean attention and recency, on the same steps and the same parts.

    pip install ".[benchmarks]"
    python benchmarks/attribution_peers.py [FOLDER [STEPS]]

ContextCite is its own package's ablations, outputs and Lasso, with a chat's parts as the sources. The package computes
the first step's ablations, which gives its time and shows that the faster passes used for the other steps agree.

AT2's package trains only on single-turn replies that it generates itself, so AT2 is written here from its paper: a
weight for each head's attention, fitted to the Pearson correlation with the effects of ablations. For each step it is
fitted on the other steps' ablations, which is far less than the paper's 2,000 examples.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import common
import numpy as np
import pandas as pd
import torch
from audit_estimate import held_out
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM, AutoTokenizer

import planlens as pl
from planlens import stats
from planlens.analyses.audit.case import Case
from planlens.prompts.part_places import dropped

with mock.patch("nltk.download"):  # the package fetches a sentence splitter on import, which this does not use
    from context_cite import solver, utils

STEP = 6
ABLATIONS = 64
HELD_OUT_ABLATIONS = 24  # for the LDS


def cpu_timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def without(case: Case, kept: np.ndarray) -> Any:
    return dropped(case.prompts[STEP], [part for part, keep in zip(case.parts, kept, strict=True) if not keep])


def logprobs(model: Any, case: Case, masks: np.ndarray) -> np.ndarray:
    return pl.logprobs(model, [without(case, mask) for mask in masks], progress=False)["logprob"].to_numpy()


def context_cite(case: Case, masks: np.ndarray, logprob: np.ndarray) -> np.ndarray:
    odds = logprob - np.log1p(-np.exp(logprob))
    return solver.LassoRegression().fit(masks, odds, len(case.prompts[STEP].reply_ids))[0]


def package_time(case: Case, masks: np.ndarray, logprob: np.ndarray) -> float:
    hf = AutoModelForCausalLM.from_pretrained(common.MODEL, dtype="float32")
    reply = case.prompts[STEP].reply_ids.tolist()
    arguments = (hf, AutoTokenizer.from_pretrained(common.MODEL), ABLATIONS, len(case.parts))
    seconds, (own_masks, odds) = cpu_timed(
        lambda: utils.get_masks_and_logit_probs(
            *arguments, lambda mask: without(case, mask).ids.tolist(), reply, 0.5, 1
        )
    )
    np.testing.assert_array_equal(own_masks, masks)
    np.testing.assert_allclose(utils.aggregate_logit_probs(odds, "log_prob"), logprob, atol=0.01)
    return seconds


def measure(model: Any, episode: pl.Episode, case: Case, is_first: bool) -> dict[str, Any]:
    count = len(case.parts)
    masks = np.array([utils._create_mask(count, 0.5, seed) for seed in range(ABLATIONS + HELD_OUT_ABLATIONS)])
    effects = logprobs(model, case, masks)
    ours, explained = cpu_timed(lambda: pl.explain(model, episode, STEP, check=0, progress=False))
    spans = [case.positions(number, STEP) for number in range(count)]
    reading = {"read": lambda prompt: prompt.positions("action") - 1, "progress": False}
    apart = [np.setdiff1d(span, np.concatenate([[], *spans[i + 1 :]])) for i, span in enumerate(spans)]
    theirs, heads = cpu_timed(lambda: pl.attention(model, [case.prompts[STEP]], lambda _: apart, **reading).values[0])
    seconds = {"planlens": ours, "AT2": theirs, "mean attention": theirs}
    if is_first:
        seconds["ContextCite"] = package_time(case, masks[:ABLATIONS], effects[:ABLATIONS])
    scores = {
        "planlens": explained.parts.sort_values("part")["estimate"].to_numpy(),
        "ContextCite": context_cite(case, masks[:ABLATIONS], effects[:ABLATIONS]),
        "mean attention": heads.mean((0, 1)),
        "recency": np.arange(count),
    }
    found = {"masks": masks, "effects": effects, "heads": heads.reshape(-1, count), "logprob": explained.logprob}
    return found | {"scores": scores, "seconds": seconds}


def at2(training: list[dict[str, Any]], step: dict[str, Any]) -> np.ndarray:
    weights = torch.full([len(step["heads"])], 1 / len(step["heads"]), requires_grad=True)
    features = torch.tensor(
        np.array([np.array(some["masks"]) @ np.array(some["heads"]).T for some in training])
    ).float()
    effects = torch.tensor([some["effects"] for some in training])
    optimiser = torch.optim.Adam([weights], lr=1e-3)
    for _ in range(1000):
        optimiser.zero_grad()
        predicted = features @ weights
        centred = [values - values.mean(1, keepdim=True) for values in (predicted, effects)]
        (-torch.cosine_similarity(*centred).mean()).backward()
        optimiser.step()
    return weights.detach().numpy() @ np.array(step["heads"])


def main(folder: str = "out/attribution-peers", count: str = "12") -> None:
    model = pl.load_model(common.MODEL)
    Path(folder).mkdir(parents=True, exist_ok=True)
    episodes = [episode for episode in held_out() if len(episode.steps) > STEP][: int(count)]
    cases = [Case(list(pl.step_prompts(model, [episode], steps=STEP)), (), [], "action") for episode in episodes]
    steps = []
    for episode, case in zip(episodes, cases, strict=True):
        if not (file := Path(folder, f"{episode.id}.json")).exists():
            file.write_text(json.dumps(measure(model, episode, case, not steps), default=np.ndarray.tolist))
        steps.append(json.loads(file.read_text()))
        print(f"{episode.id} is done.", flush=True)

    rows = []
    for case, step in zip(cases, steps, strict=True):
        scores = step["scores"] | {"AT2": at2([other for other in steps if other is not step], step)}
        ranks = [np.argsort(np.argsort(-np.array(values))) for values in scores.values()]
        drops = step["logprob"] - logprobs(model, case, np.array([rank >= k for rank in ranks for k in (1, 3)]))
        for (name, values), (top_1, top_3) in zip(scores.items(), drops.reshape(-1, 2), strict=True):
            lds = spearmanr(np.array(step["masks"][ABLATIONS:]) @ values, step["effects"][ABLATIONS:]).statistic
            rows.append({"method": name, "top-1 drop": top_1, "top-3 drop": top_3, "LDS": lds})
    table = pd.DataFrame(rows).set_index("method")

    def summary(values: pd.DataFrame) -> dict[str, str]:
        means = {name: stats.mean_of_tasks(column.to_numpy(), 0) for name, column in values.items()}
        return {name: "{:.2f} ({:.2f} to {:.2f})".format(*mean) for name, mean in means.items()}

    seconds = steps[0]["seconds"]
    lines = [{"": name, **summary(table.loc[name]), "CPU seconds": seconds.get(name)} for name in table.index.unique()]
    common.show(
        [*lines, {"": "planlens − ContextCite", **summary(table.loc["planlens"] - table.loc["ContextCite"].values)}]
    )
    print(f"ContextCite takes {seconds['ContextCite'] / seconds['planlens']:.0f} times as long on the first step.")
    print("Target: ContextCite's top-1 and top-3 drop in a twentieth of its time.")


if __name__ == "__main__":
    main(*sys.argv[1:])
