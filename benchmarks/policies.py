"""Our context policies beside LangChain's on the τ-bench logs, offline.

    python benchmarks/policies.py [FOLDER]

Policies are derived from an audit of 5 episodes, for the mean prompt of `masking`, and all are tested on the others.
LangChain's policies get limits that leave about as many tokens. A stopped run resumes from FOLDER.
"""

import sys
from pathlib import Path

import common
import pandas as pd
from langchain.agents.middleware import ClearToolUsesEdit, ContextEditingMiddleware, SummarizationMiddleware
from langchain_core.messages import trim_messages

import planlens as pl
from planlens.integrations.langchain import AgentsModel

LONGEST = 5000  # tokens in an episode's last prompt: longer ones take too long on a CPU
AUDITED = 5


def main(folder: str = "out/policies") -> None:
    model = pl.load_model(common.MODEL)
    episodes = pl.read_episodes(common.DATA / "transcripts" / "openai-chat")
    lengths = pl.step_prompts(model, episodes, through=None).rows.groupby("episode")["tokens"].max()
    episodes = [episode for episode in episodes if lengths[episode.id] <= LONGEST]
    seen, unseen = episodes[:AUDITED], episodes[AUDITED:]
    audit = pl.audit(model, seen, check=1, split=None, layers=[0], out=Path(folder, "audit"))
    print(audit, flush=True)

    masking = pl.get_policy("masking", 4)
    prompts = pl.step_prompts(model, unseen)
    tokens = pd.Series([len(prompt.with_context(masking.compact(prompt.messages)).ids) for prompt in prompts]).mean()
    policies = {
        "masking": "masking",
        "derived by age": audit.policy(tokens, unseen),
        "derived by content": audit.policy(tokens, unseen, by="content"),
        "naive": "naive",
        "masking in blocks of 4": pl.get_policy("masking", block=4),
        "trim_messages": trim_messages(
            max_tokens=2200, token_counter="approximate", include_system=True, start_on="human"
        ),
        "ContextEditingMiddleware": ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=600, keep=1)]),
        "SummarizationMiddleware": SummarizationMiddleware(
            AgentsModel(max_new_tokens=64), trigger=("tokens", 1000), keep=("messages", 4)
        ),
    }
    print(*(f"{name}: {policy!r}" for name, policy in policies.items() if "derived" in name), sep="\n", flush=True)
    result = pl.stress(model, unseen, policies=policies, out=Path(folder, "stress"), batch_size=9)
    table = result.summary.set_index("policy")[["tokens", "uncached_tokens", "cost", "delta_logprob", "low", "high"]]
    table.insert(0, "a prompt", result.steps.groupby("policy")["prompt_tokens"].mean())
    common.show(
        table.join(result.rules.pivot(index="policy", columns="rule", values="kept")).reset_index().to_dict("records")
    )
    common.show(result.compare("masking").drop(columns=["against", "budget"]).to_dict("records"))
    print(f"{len(unseen)} episodes and {len(prompts)} steps. Target: a derived policy beats masking.")


if __name__ == "__main__":
    main(*sys.argv[1:])
