"""With no flag, explain, audit and the offline stress test cover every step of a log that passes the window."""

import numpy as np
import pandas as pd
import pytest
from helpers import chat_ids, counted_passes, plain_logprobs, turn
from typer.testing import CliRunner

import planlens as pl
from planlens import progress
from planlens.cli import app

WINDOW = 400
REQUEST = "New job: keep every file."
pytestmark = pytest.mark.filterwarnings("ignore::planlens.PlanlensWarning")


def long_run(steps=16, name="run"):
    """A person speaks after step 2, step 9 gets a huge result, and step 12 writes a huge action."""
    messages = [turn("system", "You tidy."), turn("user", f"Task: tidy {name}.")]
    for step in range(steps):
        action = "write " + "la di da " * 150 if step == 12 else f"open drawer {step}"
        lines = [f"Line {n} is a pin." for n in range(150)] if step == 9 else [f"Drawer {step} holds pins."]
        messages += [turn("assistant", f"Action: {action}"), turn("user", "\n".join(lines))]
        messages += [turn("user", REQUEST)] * (step == 2)
    return pl.Episode(name, messages)


@pytest.fixture(scope="module")
def narrow(hf, tokenizer):
    return pl.load_model(hf, tokenizer=tokenizer, context_window=WINDOW, chunk=96)


def plain_score(hf, tokenizer, messages, action):
    whole = tokenizer(f"Action: {action}", return_offsets_mapping=True)
    scored = [place for place, (_, end) in enumerate(whole["offset_mapping"]) if end > len("Action: ")]
    chat = [turn(message.role, message.content) for message in messages]
    ids = np.array(whole["input_ids"])
    return plain_logprobs(hf, chat_ids(tokenizer, chat), ids.tolist())[scored, ids[scored]].sum()


def test_a_cut_keeps_the_opening_the_requests_the_plan_in_force_and_the_latest_turns(narrow):
    messages = list(long_run().messages)
    for place, text in ((4, "OLD plan"), (10, "NEW plan")):
        messages.insert(place, pl.Message("assistant", text, ("plan",) if place == 4 else ("revision", "setup")))
    prompts = pl.step_prompts(narrow, pl.Episode("run", messages), cut_middle=True, through="action", action_alone=True)
    assert prompts.rows["step"].tolist() == list(range(16))
    for kept in ("You tidy.", "Task: tidy run.", REQUEST, "NEW plan", "open drawer 14", "Drawer 14 holds"):
        assert kept in prompts.prompt_text(15)
    assert "drawer 0" not in prompts.prompt_text(15)
    assert all(len(prompt.ids) + len(prompt.reply_ids) <= WINDOW for prompt in prompts)
    assert (prompts.rows["reply_tokens_cut"] > 0).tolist() == [step == 12 for step in range(16)]


def test_an_audit_covers_every_step_and_says_what_each_could_not_see(narrow, tmp_path):
    audit = pl.audit(narrow, long_run(), check=1, out=tmp_path, progress=False)
    actions = pd.read_csv(tmp_path / "actions.csv")
    assert actions["step"].tolist() == list(range(16))
    assert actions["tokens_cut"][0] == 0
    assert (actions["tokens_cut"][10:] > 1000).all()
    assert audit.steps["estimate"].notna().all()
    assert "could not see" in (tmp_path / "report.html").read_text()
    assert "the model did not see" in (tmp_path / "explorer.html").read_text()


def test_a_result_that_lost_its_middle_is_explained_as_it_was_shown(narrow, hf, tokenizer):
    explanation = pl.explain(narrow, long_run(), 10, check="all", progress=False)
    (prompt,) = pl.step_prompts(narrow, long_run(), steps=10, cut_middle=True)
    whole = plain_score(hf, tokenizer, prompt.messages, "open drawer 10")
    assert explanation.logprob == pytest.approx(whole, abs=1e-3)
    assert f"did not see {prompt.labels['tokens_cut']:,} tokens" in explanation.describe()
    result = explanation.parts[explanation.parts["text"].str.startswith("Line 0")]
    without = plain_score(hf, tokenizer, prompt.messages[:-1], "open drawer 10")
    assert result["delta_logprob"].item() == pytest.approx(without - whole, abs=1e-3)
    lines = set(explanation.pieces["text"].str.strip())
    assert {"Line 0 is a pin.", "Line 149 is a pin."} <= lines
    assert "Line 75 is a pin." not in lines
    last = explanation.pieces[explanation.pieces["text"].str.strip() == "Line 149 is a pin."]
    assert last["tokens"].item() == len(tokenizer("Line 149 is a pin.")["input_ids"])


def test_a_policy_gets_the_whole_history_and_a_cut_baseline_is_not_called_whole(narrow, hf, tokenizer):
    episode = long_run()
    result = pl.stress(narrow, episode, policies="naive", budgets=2, progress=False)
    assert result.summary["steps"].tolist() == [16, 16]
    last = result.steps[result.steps["step"] == 15].set_index("policy")
    history = episode.messages[: episode.steps[15]]
    assert last["prompt_tokens"]["none"] == len(chat_ids(tokenizer, [turn(m.role, m.content) for m in history]))
    assert last["logprob"]["naive"] == pytest.approx(
        plain_score(hf, tokenizer, [history[0], *history[-2:]], "open drawer 15"), abs=1e-3
    )
    assert last["tokens_cut"].gt(0).to_dict() == {"none": True, "naive": False}
    assert not last["against_whole"].any()
    assert "even none was cut" in repr(result)


def test_a_dry_run_counts_every_episode(narrow):
    episodes = [long_run(16 if number == 3 else 1, f"run {number}") for number in range(9)]
    said = pl.dry_run_stress(narrow, episodes, policies="naive").set_index("policy")
    steps = pl.stress(narrow, episodes, policies="naive", progress=False).steps
    read = (steps["prompt_tokens"] - steps["tokens_cut"]).groupby(steps["policy"]).sum()
    assert said["prompt_tokens"].to_dict() == read.to_dict()


@pytest.mark.parametrize("check", ["0", "3", "all"])
def test_an_audits_dry_run_is_near_what_the_command_computes(check, folder, tmp_path):
    pl.write_episodes(pl.example_episodes(1), tmp_path / "log.jsonl")
    command = ["audit", str(tmp_path / "log.jsonl"), "--model", str(folder), "--check", check, "--dry-run"]
    said = int(CliRunner().invoke(app, command).output.split("about ")[1].split()[0].replace(",", ""))
    model = pl.load_model(folder)
    with counted_passes() as passes:
        pl.audit(model, tmp_path / "log.jsonl", check=int(check) if check.isdecimal() else check, progress=False)
    assert 0.6 < said / sum(passes) < 1.7


def test_steps_that_are_taken_again_do_not_run_the_bar_past_its_end():
    with progress.StepBar(7, "episodes", True) as bar:
        for _ in range(4):
            bar.step(10)
        bar.end_episode(steps=2, most=7)
        assert " 4/4 steps" in str(bar._bar)


def test_long_work_moves_one_bar_before_any_episode_ends(narrow, monkeypatch):
    bars = []

    class Bar(progress.tqdm):
        def update(self, n=1):
            if not self.disable:
                self.n += n
                bars.append((self.desc, self.n / self.total))

    monkeypatch.setattr(progress, "tqdm", Bar)
    pl.audit(narrow, long_run(), check=1)
    shares = [share for label, share in bars if label == "audit"]
    assert len({round(share, 1) for share in shares}) >= 8
    assert shares[-1] == pytest.approx(1, abs=1e-3)
    bars.clear()
    pl.record(pl.Agent(narrow, max_steps=4), pl.errand_tasks(1))
    assert [share for _, share in bars][:3] == [0.25, 0.5, 0.75]
