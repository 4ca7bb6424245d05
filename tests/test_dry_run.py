import shutil

import pytest
from helpers import blocks_of, chat_ids, step_prefixes, stripped

import planlens as pl
from planlens.models.remote.ndif import Client


def test_the_counts_are_those_of_the_run(hf, tokenizer, episodes, monkeypatch):
    model, seen = pl.load_model(hf, tokenizer=tokenizer, chunk=96), []
    cost = pl.dry_run(model, episodes, conditions=["strip"], noise_rows=1)
    forward = blocks_of(hf)[0].forward
    monkeypatch.setattr(blocks_of(hf)[0], "forward", lambda x, **more: seen.append(x.shape[1]) or forward(x, **more))
    pl.replay(model, episodes, conditions=["strip"], noise_rows=1)
    assert (cost.computed_tokens, cost.passes, cost.requests) == (sum(seen), len(seen), 0)
    chats = [episode.to_dict()["messages"] for episode in episodes]
    prompts = [
        {tuple(chat_ids(tokenizer, p)) for m in (chat, stripped(chat)) for p in step_prefixes(m)} for chat in chats
    ]
    assert cost.prompt_tokens == sum(len(ids) for some in prompts for ids in some)


def test_llama_70b_needs_no_weights_no_key_and_no_server(data, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(Client, "__init__", lambda *args: pytest.fail("a dry run reached for the server"))
    shutil.copy(data / "chat-templates/Meta-Llama-3.1-70B.config.json", tmp_path / "config.json")
    template = data / "chat-templates/meta-llama-Llama-3.1-8B-Instruct.jinja"
    model = pl.load_model(tmp_path, remote=True, tokenizer=tokenizer, template=template, lazy=True)
    cost = pl.dry_run(model, pl.example_episodes(40), layers="paper", out=tmp_path / "out")
    assert cost.weight_bytes == 2 * 70_553_706_496  # the model card's parameter count, in bfloat16
    assert cost.download_bytes == (cost.prompts + 8) * 15 * 8192 * 2
    assert 2 < cost.requests < 10 and cost.pass_bytes < cost.server_headroom_bytes
    assert "141.1 GB of weights" in str(cost) and not (tmp_path / "out").exists()
