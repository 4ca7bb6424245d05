"""SmolLM2-1.7B writes its own plan, plays ALFWorld and HotpotQA, and replays its own episodes.

python benchmarks/own_episodes.py GAMES_FOLDER QUESTIONS_FILE out/own

It plays in bfloat16, which halves the memory, and replays in float32.
Give the same command again to resume.
"""

import gc
import sys
from pathlib import Path

import pandas as pd

import planlens as pl

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GAMES = 8
QUESTIONS = 24
STEPS_AFTER_PLAN = 3
REPLAYED = 8  # episodes of each domain

# With the instructions alone, this model seldom writes a line that starts with "Action:". The example is invented.
WORKED_EXAMPLE = """

Always reply with exactly two lines, Thought and Action. An example:

Question: In which country was the founder of Larkspur Press born?
Thought: I need the founder of Larkspur Press.
Action: search[Larkspur Press]
Larkspur Press is a publisher, founded in 1961 by Ada Venn.
Thought: The founder is Ada Venn. I need her birthplace.
Action: search[Ada Venn]
Ada Venn is a printer who was born in Bergen, Norway.
Thought: She was born in Norway.
Action: finish[Norway]"""


def play(games: str, questions: str, out: Path) -> dict[str, list[pl.Episode]]:
    model = pl.load_model(MODEL, dtype="bfloat16", lazy=True)
    game_tasks = pl.alfworld_tasks(games)[:GAMES]
    question_tasks = pl.hotpotqa_tasks(questions)[:QUESTIONS]
    system = question_tasks[0].instructions + WORKED_EXAMPLE
    in_games = pl.Agent(model, mode="choice", temperature=0.7, max_steps=20, plan_tokens=96)
    on_questions = pl.Agent(model, system=system, guard_after=1, temperature=0.7, max_steps=7, max_new_tokens=64)
    return {
        "HotpotQA": pl.record(on_questions, question_tasks, out=out / "HotpotQA/episodes", batch_size=QUESTIONS),
        "ALFWorld": pl.record(in_games, game_tasks, out=out / "ALFWorld/episodes", batch_size=GAMES),
    }


def main(games: str, questions: str, out: Path) -> None:
    recorded = play(games, questions, out)
    gc.collect()
    model = pl.load_model(MODEL, lazy=True)
    for domain, episodes in recorded.items():
        outcomes = pd.Series([episode.meta["outcome"] for episode in episodes])
        print(f"\n{domain}: {outcomes.value_counts().to_dict()}")
        options = {"conditions": ["strip", "swap"], "steps": f"near-plan:{STEPS_AFTER_PLAN}"}
        with_plan = [episode for episode in episodes if episode.plan][:REPLAYED]
        run = pl.replay(model, with_plan, out=out / domain / "replay", noise_rows=1, **options)
        print(pl.decay(run).query("offset >= 1").to_string(index=False))
        print(pl.decay_factor(run).to_string(index=False))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
