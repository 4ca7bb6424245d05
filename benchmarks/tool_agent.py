"""Context policies on a live agent that calls tools, beside LangChain's.

    python benchmarks/tool_agent.py [FOLDER [TASKS [MODEL [DTYPE]]]]

A stopped run resumes from FOLDER.
"""

import sys

import common
from langchain_core.messages import trim_messages

import planlens as pl


def main(
    folder: str = "out/tool-agent",
    count: str = "10",
    name: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    dtype: str = "bfloat16",
) -> None:
    agent = pl.Agent(pl.load_model(name, dtype=dtype), max_steps=2, max_new_tokens=56)
    policies = {
        "none": "none",
        "naive": "naive",
        "trim_messages": trim_messages(max_tokens=2, token_counter=len, start_on=("human", "ai")),
    }
    result = pl.stress(agent, pl.mailroom_tasks(int(count)), policies=policies, budgets=2, out=folder, batch_size=48)
    columns = ["policy", "success", "low", "high", "tokens", "uncached_tokens", "rules_kept", "broke_a_rule"]
    common.show(result.summary[[*columns, "calls", "malformed_calls"]].to_dict("records"))
    common.show(result.rules.to_dict("records"))
    common.show(result.compare("none").to_dict("records"))


if __name__ == "__main__":
    main(*sys.argv[1:])
