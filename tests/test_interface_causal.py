"""Edits, head attribution and carry-over, on every back end against plain Hugging Face hooks and masks."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    also_on_a_real_remote_model,
    assert_states,
    blocks_of,
    chat_ids,
    masked_pass,
    output_hook,
    plain_logprobs,
    plain_states,
    plain_writes,
    projection_of,
    short_episode,
    step_prefixes,
    stripped,
    token_span,
    turn,
)
from scipy.spatial.distance import cosine

import planlens as pl
from planlens.conditions.controls import FILLER

IDS = [list(range(10, 80)), [*range(10, 50), 5, 6, 7]]


def vector(model, seed=0):
    return torch.randn(model.d_model, generator=torch.Generator().manual_seed(seed))


@also_on_a_real_remote_model
def test_edits_compose_in_order_at_their_positions(subject):
    model, hf, _ = subject
    v, u, blocks = vector(model), vector(model, 1) / vector(model, 1).norm(), blocks_of(hf)
    edits = [
        pl.Add(v, 0, 0.5, relative=True, at=slice(20, None)),
        pl.Project(3 * u, [0]),
        pl.Ablate([(1, 2)], at=[3, -1]),
    ]

    def steer(x):
        x[0, 20:] += 0.5 * x[0, 20:].norm(dim=-1, keepdim=True) * v / v.norm()
        x[0] -= (x[0] @ u)[:, None] * u

    def ablate(module, args):
        z = args[0].clone()
        z.view(z.shape[1], hf.config.num_attention_heads, -1)[[3, -1], 2] = 0
        return (z,)

    with output_hook(blocks[0], steer), projection_of(blocks[1]).register_forward_pre_hook(ablate):
        expected = [plain_states(hf, ids)[-1, :3] for ids in IDS]
    assert_states(pl.capture(model, IDS, layers=[0, 1, 2], edits=edits).values, expected)
    assert cosine(expected[0][2], plain_states(hf, IDS[0])[-1, 2]) > 1e-3


def test_strength_zero_changes_nothing_and_a_patch_restores_the_output(subject):
    model, hf, _ = subject
    a, b, last = IDS[0], [*IDS[0][:30], *range(100, 140)], model.n_layers - 1
    edits = [pl.Add(vector(model), 1, 0.0, relative=True)]
    assert np.array_equal(*(pl.capture(model, [a], layers=[2], edits=e).values for e in (edits, None)))
    expected = plain_logprobs(hf, a, [7])[0, 7]
    assert abs(plain_logprobs(hf, b, [7])[0, 7] - expected) > 0.01
    for states in (pl.capture(model, [a], layers=[last]), pl.capture(model, [a], layers=[0], read="tokens")):
        assert pl.logprobs(model, [b], [[7]], edits=pl.Patch(states))["logprob"][0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("at", ["all", "new", "onward"])
def test_steered_generation_equals_a_plain_hook(subject, at):
    model, hf, _ = subject
    v, expected, plain = vector(model), [], []
    for ids in IDS:

        def steer(x, ids=ids):
            start = 0 if x.shape[1] == 1 else {"all": 0, "new": len(ids), "onward": len(ids) - 1}[at]
            x[0, start:] += 1.5 * x[0, start:].norm(dim=-1, keepdim=True) * v / v.norm()

        plain.append(hf.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0, len(ids) :].tolist())
        with output_hook(blocks_of(hf)[1], steer):
            expected.append(hf.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0, len(ids) :].tolist())
    table = pl.generate(model, IDS, max_new_tokens=5, edits=pl.Add(v, 1, 1.5, relative=True, at=at))
    assert [line.ids + [2] * line.finished for line in table.itertuples()] == expected != plain


def test_carry_over_equals_plain_4d_masks(subject):
    model, hf, tokenizer = subject
    records = [short_episode("a"), short_episode("b", "Heat the egg.")]
    steps = pl.carry_over(model, records, layers=[1], max_offset=2, limit=1).steps
    messages = step_prefixes(records[0]["messages"])[2]
    reply = tokenizer("take mug", add_special_tokens=False)["input_ids"]
    for text, plan in [("plan", messages[5]["content"]), ("swap", "Heat the egg.")]:
        messages[5] = messages[5] | {"content": plan}
        ids, observed = chat_ids(tokenizer, messages), token_span(tokenizer, messages, "You see a mug.")[0]
        for name, ends in [("plan", [plan]), ("exchange", ["What is your plan?", "Continue."])]:
            span = token_span(tokenizer, messages, *ends)
            runs = [masked_pass(hf, ids + reply, span, start) for start in (10**6, observed, span[-1] + 1)]
            visible, late, always = (run.hidden_states[2][0, len(ids) - 1].double() for run in runs)
            scores = [run.logits[0, len(ids) - 1 : -1].log_softmax(-1)[range(len(reply)), reply].sum() for run in runs]
            (line,) = steps.query(f"offset == 2 and text == {text!r} and span == {name!r}").itertuples()
            deleted = plain_states(hf, chat_ids(tokenizer, stripped(messages)))[-1, 1]
            expected = [cosine(visible, late), cosine(visible, always), cosine(late, always), cosine(late, deleted)]
            np.testing.assert_allclose([line.late, line.always, line.gap, line.deleted], expected, atol=1e-7, rtol=2e-3)
            np.testing.assert_allclose(
                [line.logprob_visible, line.logprob_late, line.logprob_always], scores, atol=1e-3
            )
    hidden = pl.capture(model, [ids], layers=[1], edits=pl.Hide(span, at=slice(observed, None)))
    assert_states(hidden.values[0, 0], late.numpy())


def test_writes_and_attention_equal_those_from_the_weights(subject):
    model, hf, tokenizer = subject
    record, v, count = short_episode(), vector(model).double(), hf.config.num_attention_heads
    result = pl.attribute_heads(model, [record], direction=v.numpy(), layer=2)
    assert result.reconstruction_error < 1e-4
    eager, messages = copy.deepcopy(hf), record["messages"][:-1]
    eager.set_attn_implementation("eager")
    expected, states, attentions = plain_writes(eager, chat_ids(tokenizer, messages), 2)
    ours, span = result.writes.query("step == 3"), token_span(tokenizer, messages, messages[5]["content"])
    np.testing.assert_allclose(ours["write"], expected @ v / v.norm(), atol=1e-3, rtol=1e-3)
    assert result.steps["total"].iloc[-1] == pytest.approx(float(states @ v / v.norm()), rel=1e-3)
    shares = [attentions[layer][0, head, -1, span].sum() for layer in range(3) for head in range(count)]
    np.testing.assert_allclose(ours["attention"].dropna(), shares, atol=1e-4)


@also_on_a_real_remote_model
def test_an_audit_equals_plain_passes(subject):
    model, hf, tokenizer = subject
    messages = [turn("user", "Task: wash the mug."), turn("assistant", "look"), turn("user", "You see a drawer.")]
    messages += [turn("assistant", "open drawer"), turn("user", "You see a mug.")]
    steps = pl.audit(model, [*messages, turn("assistant", "take mug")], check="all", layers=[1]).steps
    (line,) = steps.query("step == 2 and kind == 'observation' and age == 2").itertuples()
    ids, reply = chat_ids(tokenizer, messages), tokenizer("take mug", add_special_tokens=False)["input_ids"]
    span, filled = token_span(tokenizer, messages, "You see a drawer."), list(ids)
    filled[span[0] : span[-1] + 1] = tokenizer(" " + " ".join(FILLER), add_special_tokens=False)["input_ids"][
        : len(span)
    ]
    runs = [ids, chat_ids(tokenizer, messages[:2] + messages[3:]), filled]
    states = [plain_states(hf, run)[-1, 1] for run in runs]
    scores = np.array([plain_logprobs(hf, run, reply)[range(len(reply)), reply].sum() for run in runs])
    np.testing.assert_allclose(
        [line.distance, line.control_distance], [cosine(states[0], x) for x in states[1:]], atol=1e-7, rtol=2e-3
    )
    np.testing.assert_allclose([line.delta_logprob, line.control_delta_logprob], scores[1:] - scores[0], atol=2e-3)
    eager = copy.deepcopy(hf)
    eager.set_attn_implementation("eager")
    with torch.no_grad():
        patterns = torch.cat(eager(torch.tensor([ids + reply]), output_attentions=True).attentions)[..., span].sum(-1)
    patterns = patterns[{3: slice(1, 3), 30: slice(10, 23)}[model.n_layers]]
    shares = [patterns[..., len(ids) - 1], patterns[..., len(ids) - 1 : -1].mean(-1)]
    np.testing.assert_allclose([line.state_attention, line.action_attention], [x.mean() for x in shares], atol=1e-4)
