"""One suite for the model interface, run on every back end against plain Hugging Face."""

import numpy as np
import pytest
import torch
from helpers import (
    Counting,
    also_on_a_real_remote_model,
    assert_distances,
    assert_states,
    blocks_of,
    chat_ids,
    grid,
    loop_probe,
    plain_distances,
    plain_logprobs,
    plain_states,
    short_episode,
    step_prefixes,
    stripped,
)
from scipy import stats
from scipy.special import expit, rel_entr

import planlens as pl

IDS = [list(range(10, 80)), [*range(10, 50), 5, 6, 7], [9, 8]]


@also_on_a_real_remote_model
def test_replay_with_behaviour_and_a_noise_floor(subject):
    model, hf, tokenizer = subject
    records = [short_episode("a"), short_episode("b", "Heat the egg.")]
    run = pl.replay(model, records, conditions=["strip"], behaviour=True, noise_rows=1)
    for record in records:
        messages = record["messages"]
        expected = plain_distances(hf, messages, stripped(messages), lambda m: chat_ids(tokenizer, m))
        assert_distances(grid(run.signal, record["id"], "strip"), expected)
    reply = tokenizer("go to sink", add_special_tokens=False)["input_ids"]
    p, q = (plain_logprobs(hf, chat_ids(tokenizer, m), reply) for m in (messages[:-1], stripped(messages[:-1])))
    assert run.behaviour["kl"].iloc[-1] == pytest.approx(rel_entr(np.exp(p), np.exp(q)).sum(), abs=1e-3)
    assert run.behaviour["delta_logprob"].iloc[-1] == pytest.approx((q - p)[range(len(reply)), reply].sum(), abs=1e-3)
    assert run.noise_floor["distance"].max() < 1e-9 and run.provenance["precision"] == "float32"


def test_token_ids_with_an_early_stop(subject):
    model, hf, _ = subject
    cache = pl.capture(model, IDS, layers=[1, 0])
    assert cache.layers == [0, 1] and list(cache.rows["tokens"]) == [70, 43, 2]
    assert_states(cache.values, [plain_states(hf, ids)[-1, :2] for ids in IDS])


def test_strings_at_the_embedding_and_the_final_norm(subject):
    model, hf, tokenizer = subject
    texts = ["You see a mug.", "You see a drawer"]
    with torch.no_grad():
        hidden = [hf(torch.tensor([tokenizer(t)["input_ids"]]), output_hidden_states=True).hidden_states for t in texts]
    cache = pl.capture(model, texts, layers=["embed", "final_norm"])
    assert_states(cache.values, [[states[0][0, -1].numpy(), states[-1][0, -1].numpy()] for states in hidden])


def test_attention_mlp_and_heads(subject):
    model, hf, _ = subject
    block, seen = blocks_of(hf)[1], []
    projection = block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj
    with projection.register_forward_pre_hook(lambda module, args: seen.append(args[0][0, -1].numpy())):
        states = plain_states(hf, IDS[1])[-1]
    attention, mlp, heads = (
        pl.capture(model, IDS, site=s, layers=[1]).at(1)[1] for s in ("attn_out", "mlp_out", "heads")
    )
    assert heads.shape[0] == hf.config.num_attention_heads
    assert_states(heads.ravel(), seen[0])
    assert_states(attention + mlp, states[1] - states[0])
    with torch.no_grad():
        written = projection(torch.tensor(seen[0]))
        normed = hasattr(block, "post_feedforward_layernorm")
        assert_states(attention, (block.post_attention_layernorm(written) if normed else written).numpy())


def test_the_mean_over_a_span(subject):
    model, hf, tokenizer = subject
    messages = short_episode()["messages"]
    messages[3] |= {"spans": [{"tag": "clue", "start": 7, "end": 16}]}
    cache = pl.capture(model, messages, read="span:clue", layers=[2])
    ids, span = (
        chat_ids(tokenizer, step_prefixes(messages)[1]),
        tokenizer(" a drawer", add_special_tokens=False)["input_ids"],
    )
    at = next(i for i in range(len(ids)) if ids[i : i + len(span)] == span)
    assert list(cache.rows["step"]) == [1, 2, 3]
    assert_states(cache.at(2), [plain_states(hf, ids)[at : at + len(span), 2].mean(0)] * 3)


def test_logprobs(subject):
    model, hf, _ = subject
    tails = [[7], list(range(100, 170)), [3, 4]]
    table = pl.logprobs(model, IDS, tails)
    for prompt, tail, line in zip(IDS, tails, table.itertuples(), strict=True):
        expected = plain_logprobs(hf, prompt, tail)[range(len(tail)), tail]
        np.testing.assert_allclose(line.token_logprobs, expected, atol=1e-3)
        assert line.logprob == pytest.approx(expected.sum(), abs=1e-2)


@also_on_a_real_remote_model
def test_greedy_generation_in_a_padded_batch(subject):
    model, hf, tokenizer = subject
    prompts = [[{"role": "user", "content": text}] for text in ("Say hi.", "Answer yes or no: is snow cold?")]
    for prompt, line in zip(prompts, pl.generate(model, prompts, max_new_tokens=12).itertuples(), strict=True):
        ids = chat_ids(tokenizer, prompt)
        expected = hf.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
        assert line.ids + [tokenizer.eos_token_id] * line.finished == expected


def test_sampling_follows_the_models_distribution_and_its_seed(subject):
    model, hf, _ = subject
    table = pl.generate(model, [IDS[2]] * 300, max_new_tokens=2, temperature=0.5, seed=1)
    logits = plain_logprobs(hf, IDS[2], [0])[0] / 0.5
    chances = np.exp(logits - np.logaddexp.reduce(logits))
    likely = np.argsort(-chances)[: np.searchsorted(np.cumsum(np.sort(chances)[::-1]), 0.4) + 1]
    hits = sum((ids or [2])[0] in likely for ids in table["ids"])
    assert stats.binomtest(hits, 300, chances[likely].sum()).pvalue > 1e-3
    again = pl.generate(model, [IDS[2], IDS[0], IDS[2]], max_new_tokens=2, temperature=0.5, seed=1)
    assert list(again["ids"][[0, 2]]) == list(table["ids"][[0, 2]])


def test_bad_prompts(subject):
    model = subject[0]
    for inputs, message in [
        ([[]], "no tokens"),
        ([[10**7]], "outside"),
        ([[5] * 9000], "window"),
        ([[0.5]], "not a string"),
    ]:
        with pytest.raises(pl.PlanlensError, match=f"input 0: .*{message}"):
            pl.capture(model, inputs)


def test_an_agents_choices_equal_constrained_decoding(subject):
    model, hf, tokenizer = subject
    choices = ["go to shelf 1", "go to shelf 12", "go to sink", "look", "take mug"]
    options = [[*tokenizer(c, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id] for c in choices]
    tasks = [Counting(name, 2, choices=choices) for name in ("go to the shelf", "take the mug", "look")]
    for episode in pl.record(pl.Agent(model, mode="choice", guard_after=None), tasks):
        prefixes = step_prefixes([m.to_dict() for m in episode.messages])
        for messages, line in zip(prefixes, episode.meta["log"], strict=True):
            ids = chat_ids(tokenizer, messages)

            def allowed(row, so_far, ids=ids):
                new = so_far[len(ids) :].tolist()
                return [option[len(new)] for option in options if option[: len(new)] == new]

            new = hf.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False, prefix_allowed_tokens_fn=allowed)
            assert line["action"] == tokenizer.decode(new[0, len(ids) : -1])


@pytest.mark.parametrize("mode", ["free", "choice"])
def test_the_probe_companion_reads_the_states_of_the_agents_own_reply(subject, mode):
    model, hf, tokenizer = subject
    probe = loop_probe(model, layer=1, window=3)
    companion = pl.Companion(pl.ProbeMonitor(probe, threshold=2))
    agent = pl.Agent(model, mode=mode, guard_after=None, max_steps=1, max_new_tokens=6, companion=companion)
    tasks = [Counting(name, choices=["go to the shelf now", "take the mug"]) for name in ("a", "go to the shelf")]
    for episode in pl.record(agent, tasks):
        ids = chat_ids(tokenizer, [m.to_dict() for m in episode.messages[:2]])
        if mode == "free":
            whole = hf.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, :-1].tolist()
        else:
            whole = ids + tokenizer(episode.messages[2].content, add_special_tokens=False)["input_ids"]
        state = plain_states(hf, whole)[len(ids) :, 1][-3:].mean(0)
        assert episode.meta["log"][0]["checks"][0]["score"] == pytest.approx(
            expit(state @ probe.weights + probe.bias), abs=1e-3
        )
