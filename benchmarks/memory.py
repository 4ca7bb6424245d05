"""Peak memory, each case in a process of its own: a long episode, many episodes, and a 70B dry run."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import common

import planlens as pl

LONG = 8000


def long_episode(out: Path) -> dict[str, Any]:
    """Real episodes end to end, up to just past 8,000 tokens."""
    model, (first, *others) = pl.load_model(common.MODEL, device="cpu"), common.alfworld()[:30]
    messages = [*pl.move_plan_to_guard(first).messages, *(m for e in others for m in e.without_plan().messages[2:])]
    episode = pl.Episode("long", messages[:420])
    lengths = [len(ids) for ids in common.step_ids(model.tokenizer, episode)]
    last = next(step for step, length in enumerate(lengths) if length >= LONG)
    run = pl.replay(model, [pl.Episode("long", messages[: episode.steps[last] + 1])], conditions=["strip"], out=out)
    return {"case": f"one episode of {run.activations(layers=[0]).rows['tokens'].max():,} tokens", "target": "3 GB"}


def many_episodes(out: Path, count: int) -> dict[str, Any]:
    model = pl.load_model(common.MODEL, device="cpu")
    pl.replay(model, pl.example_episodes(count), conditions=["strip"], out=out)
    return {"case": f"{count} example episodes", "target": "no growth"}


def dry_run_70b(out: Path) -> dict[str, Any]:
    """Llama-3.1-70B's config and template, with SmolLM2's tokenizer standing in for its own."""
    templates = common.DATA / "chat-templates"
    shutil.copy(templates / "Meta-Llama-3.1-70B.config.json", out / "config.json")
    template = templates / "meta-llama-Llama-3.1-8B-Instruct.jinja"
    model = pl.load_model(out, remote=True, tokenizer=common.MODEL, template=template, lazy=True)
    cost = pl.dry_run(model, common.alfworld(), limit=81, guard_after=2, layers="paper", out=out / "run")
    print(cost, file=sys.stderr)
    return {"case": f"dry run of {cost.episodes} episodes at 70B", "target": "1.5 GB"}


CASES = {
    "long": long_episode,
    "few": lambda out: many_episodes(out, 6),
    "many": lambda out: many_episodes(out, 60),
    "dry-run": dry_run_70b,
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(CASES[sys.argv[1]](Path(folder)) | {"peak GB": common.peak_gigabytes()}))
    else:
        common.show([json.loads(subprocess.check_output([sys.executable, __file__, case])) for case in CASES])
