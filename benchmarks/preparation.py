"""The CPU time of a dry run, which is all the work before the model runs, with ten times the steps.

The episode repeats real ALFWorld turns. The conditions are strip, filler, shuffle and swap.
"""

import time
import warnings

import common

import planlens as pl

TEMPLATES = {"SmolLM2": None, "Qwen3": "Qwen-Qwen3-0.6B.jinja", "gpt-oss": "gptoss.jinja"}


def lengthened(episode: pl.Episode, steps: int) -> pl.Episode:
    guarded = pl.move_plan_to_guard(episode, after=0)
    opening = guarded.messages[: guarded.steps[0]]
    turns = guarded.messages[guarded.steps[0] : guarded.steps[-1]]
    return pl.Episode(episode.id, [*opening, *(turns * steps)[: 2 * steps - 1]])


def main() -> None:
    warnings.simplefilter("ignore", pl.PlanlensWarning)
    episode, donor = [e for e in common.alfworld() if len(e.steps) == 20 and e.plan][:2]
    lines = []
    for name, file in TEMPLATES.items():
        model = pl.load_model(common.MODEL, template=file and common.DATA / "chat-templates" / file, lazy=True)
        model.window = None  # nothing is computed
        seconds = {}
        for steps in (20, 20, 200, 2000):  # the first run warms up
            start = time.process_time()
            pl.dry_run(model, [lengthened(episode, steps), lengthened(donor, 20)], limit=1, progress=False)
            seconds[steps] = time.process_time() - start
        line = {f"{steps} steps, s": value for steps, value in seconds.items()}
        ratios = {"200 / 20": seconds[200] / seconds[20], "2000 / 200": seconds[2000] / seconds[200]}
        lines.append({"template": name} | line | ratios)
    common.show(lines)


if __name__ == "__main__":
    main()
