"""How replay's time and peak memory grow with ten times the episodes, and ten times the steps."""

import json
import subprocess
import sys
import tempfile

import common

import planlens as pl


def one(count: int, steps: int) -> None:
    """Real turns, repeated as far as needed, after a guard."""
    model, episodes = pl.load_model(common.MODEL, device="cpu"), []
    for episode in [e for e in common.alfworld() if e.plan and len(e.steps) > 4][:count]:
        guarded = pl.move_plan_to_guard(episode, after=0)
        opening, turns = guarded.messages[: guarded.steps[0]], guarded.messages[guarded.steps[0] : guarded.steps[-1]]
        episodes.append(pl.Episode(episode.id, [*opening[2:], *(turns * steps)[: 2 * steps - 1]]))
    with tempfile.TemporaryDirectory() as out:
        options = {"conditions": ["strip"], "noise_rows": 0, "progress": False}
        tokens = pl.dry_run(model, episodes, **options).computed_tokens
        seconds = common.timed(lambda: pl.replay(model, episodes, out=out, **options))[0]
    print(json.dumps({"tokens": tokens, "seconds": seconds, "peak GB": common.peak_gigabytes()}))


def main() -> None:
    lines = []
    for count, steps in [(2, 6), (20, 6), (2, 60)]:
        line = json.loads(subprocess.check_output([sys.executable, __file__, str(count), str(steps)]))
        ratios = {f"× {name}": value / (lines[0] if lines else line)[name] for name, value in line.items()}
        lines.append({"episodes": count, "steps": steps} | line | ratios)
    common.show(lines)


if __name__ == "__main__":
    one(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
