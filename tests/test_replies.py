"""The scored reply is the chat template's own rendering of the turn, checked against plain Hugging Face."""

import numpy as np
import pytest
from helpers import CHATML, DATA, plain_logprobs, plain_states, turn

import planlens as pl

NAMES = sorted(path.stem for path in (DATA / "chat-templates").glob("*.jinja")) or ["absent"]
OPENING = [{"role": "user", "content": "Is it cold?"}]


def call(city):
    return {"id": f"abcde{city}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


TURNS = {
    "text": {"content": "It is cold."},
    "call": {"content": "", "tool_calls": [call("Oslo")]},
    "parallel": {"content": "", "tool_calls": [call("Oslo"), call("Lima")]},
    "reasoning": {"content": "It is cold.", "reasoning_content": "Snow lies.", "thinking": "Snow lies."},
}
ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|return|>", "<|call|>", "")
# The turns that a template cannot write after its generation header.
BY_RULE = {
    "deepseek": set(TURNS),
    "google-gemma-4": set(TURNS),
    "google-gemma-2": {"call", "parallel", "reasoning"},
    "gptoss": {"parallel"},
    "meta-llama": {"parallel", "reasoning"},
    "Qwen-Qwen2.5": {"reasoning"},
    "Mistral": {"reasoning"},
    "mistralai": {"reasoning"},
}


@pytest.fixture
def under(data, hf, tokenizer):
    def load(name, **options):
        (path,) = (data / "chat-templates").glob(f"{name}*.jinja")
        return pl.load_model(hf, tokenizer=tokenizer, template=path, backend="nnsight", **options)

    return load


def episode_of(*turns):
    return pl.Episode("e", [*OPENING, *({"role": "assistant", **fields} for fields in turns)])


def plain_score(hf, tokenizer, prompt, reply):
    start = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    ids = tokenizer(reply, add_special_tokens=False)["input_ids"]
    return plain_logprobs(hf, start, ids)[range(len(ids)), ids].sum()


@pytest.mark.parametrize("name", NAMES)
def test_every_template_with_text_calls_and_reasoning(under, hf, tokenizer, name):
    model = under(name)
    by_rule = next((kinds for prefix, kinds in BY_RULE.items() if name.startswith(prefix)), ())
    for kind, fields in TURNS.items():
        prompts = pl.step_prompts(model, episode_of(fields))
        prompt, reply = prompts.prompt_text(0), prompts.reply_text(0)
        assert bool(prompts.notes) == (kind in by_rule), kind
        assert all(part in reply for part in [fields["content"], *(["Oslo"] * ("tool_calls" in fields))]), kind
        assert ("Lima" in reply) == (kind == "parallel")
        assert (prompt + reply).count("<think>") == (prompt + reply).count("</think>"), kind
        if kind not in by_rule:
            chat = [*OPENING, {"role": "assistant", **fields}]
            whole = tokenizer.apply_chat_template(chat, chat_template=model.template.source, tokenize=False)
            assert whole.startswith(prompt + reply), kind
            assert whole.removeprefix(prompt + reply).strip() in ENDS, kind
        ours = pl.logprobs(model, prompts)["logprob"].item()
        assert ours == pytest.approx(plain_score(hf, tokenizer, prompt, reply), abs=2e-3), kind


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("meta-llama", "call", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("gptoss", "text", "<|channel|>final<|message|>It is cold."),
        ("Qwen-Qwen3", "text", "<think>\n\n</think>\n\nIt is cold."),
        ("qwen3_5", "reasoning", "Snow lies.\n</think>\n\nIt is cold."),
        ("deepseek", "text", "\n</think>\n\nIt is cold."),
        ("deepseek", "reasoning", "Snow lies.\n</think>\n\nIt is cold."),
        ("google-gemma-4", "call", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'),
        ("google-gemma-4", "reasoning", "It is cold."),
        ("meta-llama", "reasoning", "It is cold."),
    ],
)
def test_the_exact_reply(under, name, kind, expected):
    model = under(name, lazy=True)
    assert pl.step_prompts(model, episode_of(TURNS[kind])).reply_text(0) == expected
    if kind == "reasoning" and name != "meta-llama":  # which has no notion of reasoning, and writes the text as it is
        inline = episode_of({"content": "<think>\nSnow lies.\n</think>\n\nIt is cold."})
        assert pl.step_prompts(model, inline).reply_text(0) == expected


def test_a_template_that_moves_the_system_prompt_or_prints_its_header_unasked(under, hf, tokenizer):
    messages = [turn("system", "Be brief."), *OPENING, turn("assistant", "Yes.")]
    always = CHATML.replace("{% if add_generation_prompt %}", "{% if true %}")
    for model in (under("mistralai", lazy=True), pl.load_model(hf, tokenizer=tokenizer, template=always, lazy=True)):
        prompts = pl.step_prompts(model, messages)
        assert "Be brief." in prompts.prompt_text(0)
        assert prompts.reply_text(0) == "Yes."
        assert prompts.notes == []


def test_every_analysis_scores_that_reply(under, hf, tokenizer):
    model = under("Qwen-Qwen2.5")
    messages = [*OPENING, turn("assistant", "Ask, then tell.", "plan"), turn("user", "Continue.", "guard")]
    episode = pl.Episode("e", [*messages, {"role": "assistant", **TURNS["call"]}])
    reply = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    whole, stripped = (
        tokenizer.apply_chat_template(
            some, chat_template=model.template.source, add_generation_prompt=True, tokenize=False
        )
        for some in (messages, OPENING)
    )
    with_plan, without = (plain_score(hf, tokenizer, prompt, reply) for prompt in (whole, stripped))
    behaviour = pl.replay(model, episode, conditions="strip", behaviour=True).behaviour
    assert list(behaviour.loc[0, ["logprob", "delta_logprob"]]) == pytest.approx(
        [without, without - with_plan], abs=2e-3
    )
    assert pl.stress(model, episode, policies="none").steps["logprob"].item() == pytest.approx(with_plan, abs=2e-3)
    no_plan = tokenizer.apply_chat_template(
        [*OPENING, messages[2]], chat_template=model.template.source, add_generation_prompt=True, tokenize=False
    )
    audited = pl.audit(model, episode, check="all", progress=False).steps.set_index("kind")["delta_logprob"]
    assert audited["plan"] == pytest.approx(plain_score(hf, tokenizer, no_plan, reply) - with_plan, abs=2e-3)
    start, ids = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in (whole, reply))
    mean = plain_states(hf, start + ids)[len(start) :, 1].mean(axis=0)
    np.testing.assert_allclose(pl.capture(model, episode, read="reply", layers=[1]).at(1)[0], mean, atol=1e-4)


def test_an_action_span_a_prefill_and_a_continuation_come_after_the_templates_opening(under, tokenizer):
    model = under("Qwen-Qwen3")
    text = "Thought: look.\nAction: go to the sink"
    episode = episode_of({"content": text, "spans": [pl.Span("action", text.index("go to"), len(text))]})
    (prompt,) = pl.step_prompts(model, episode)
    assert tokenizer.decode(np.r_[prompt.ids, prompt.reply_ids][prompt.positions("action")]).strip() == "go to the sink"
    prefilled = pl.step_prompts(model, episode, prefill="Action: go to the")
    assert prefilled.prompt_text(0).endswith("assistant\n<think>\n\n</think>\n\nAction: go to the")
    assert prefilled.reply_text(0) == " sink"
    assert prompt.with_reply("Yes.").text.endswith("</think>\n\n")
    assert prompt.with_reply("<think>\nHm").text == prompt.text


def test_a_live_choice_is_made_after_the_templates_opening(under, hf, tokenizer):
    model = under("gptoss")
    (episode,) = pl.record(pl.Agent(model, max_steps=1), pl.errand_tasks(1))
    prompt = pl.step_prompts(model, episode).prompt_text(0) + "<|channel|>final<|message|>Step 1: go to the"
    ids = tokenizer(prompt, add_special_tokens=False)["input_ids"]
    firsts = [tokenizer(choice[17:])["input_ids"][0] for choice in pl.errand_tasks(1)[0].reset(0).choices]
    best = firsts[plain_logprobs(hf, ids, [0])[0][firsts].argmax()]
    assert tokenizer(episode.meta["log"][0]["action"][17:])["input_ids"][0] == best


def test_stress_steer_and_logprobs_can_keep_a_plan_inside_reasoning(under):
    model = under("Qwen-Qwen3")
    chat = [*OPENING, turn("assistant", "<think>Ask, then tell.</think>\n\nAsk."), turn("user", "Cold.")]
    episodes = pl.read_episodes([*chat, turn("assistant", "Tell.")])
    options = {"policies": "plan_evicted", "budgets": 1}
    lost = pl.stress(model, episodes, **options)
    assert any("never reaches the model" in note for note in lost.notes)
    assert lost.summary["delta_logprob"][1] == pytest.approx(0, abs=1e-4)
    kept = pl.stress(model, episodes, keep_reasoning=True, **options)
    assert abs(kept.summary["delta_logprob"][1]) > 1e-2
    direction = {"direction": np.ones(model.d_model), "layers": [0], "strengths": [1]}
    steered = [pl.steer(model, episodes, keep_reasoning=keep, **direction)["change"][0] for keep in (False, True)]
    assert steered[0] != pytest.approx(steered[1], abs=1e-3)
    scores = [pl.logprobs(model, chat, "Tell.", keep_reasoning=keep)["logprob"].item() for keep in (False, True)]
    assert scores[0] != pytest.approx(scores[1], abs=1e-3)
