"""Strict stripping for reasoning models, beside the control that the paper lacks.

python recipes/reasoning.py my_logs.jsonl --model MODEL --out out/reasoning
"""

import argparse
import re
from dataclasses import replace

import common
import pandas as pd

import planlens as pl

CONTROLS = {"strict_strip": "no_reasoning", "redact": "no_restatement"}
CONDITIONS = ["strip", *CONTROLS, *CONTROLS.values()]
THOUGHT = re.compile(r"\Athought(?: \d+)?:\s*(.*?)\s*^\s*(?=action)", re.IGNORECASE | re.DOTALL | re.MULTILINE)


def wrap_thoughts(episode: pl.Episode) -> pl.Episode:
    """Make `Thought: …` look like a reasoning model's `<think>` block."""
    messages = list(episode.messages)
    for index in episode.steps:
        if found := THOUGHT.match(messages[index].content):
            closed = messages[index].splice(found.end(1), found.end(), "\n</think>\n\n")
            messages[index] = closed.splice(0, found.start(1), "<think>\n")
    source = "constructed, by wrapping each labelled thought in <think> tags; no reasoning model wrote them"
    return replace(episode, messages=tuple(messages), meta={**episode.meta, "source": source})


def verdict(change: pd.Series) -> str:
    if change["withheld"]:
        return f"the change has no interval, because {change['withheld']}"
    trend = "rises" if change["low"] > 0 else "falls" if change["high"] < 0 else "does not clearly change"
    return f"the plan's own effect {trend}"


def changes_from_strip(run: pl.Run) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each condition's curve, and its paired change from `strip`, on the steps that all the conditions have."""
    keys, lines = ["episode", "task_id", "step", "offset"], {}
    for name in ["strip", *CONTROLS]:
        lines[name] = run.compare("original", name).groupby(keys)["distance"].mean()
    for name, control in CONTROLS.items():
        # Where the control has nothing to remove it is the unchanged episode, so the two are the same there.
        own = run.compare(control, name).groupby(keys)["distance"].mean() if control in run.conditions else lines[name]
        lines[f"{control} vs {name}"] = own.reindex(lines[name].index).fillna(lines[name])
    wide = pd.DataFrame(lines).dropna().query("offset >= 1")  # the same steps in every column

    def summarise(table: pd.DataFrame) -> pd.DataFrame:
        return pl.decay(table.melt(var_name="condition", value_name="distance", ignore_index=False).reset_index())

    curve = summarise(wide)
    gain = summarise(wide.sub(wide["strip"], axis=0)).rename(columns={"mean": "change"})
    table = curve[["condition", "offset", "episodes", "mean"]].join(gain[["change", "low", "high"]])
    table["percent"] = 100 * table["change"] / (table["mean"] - table["change"])
    table["withheld"] = gain["withheld"].mask(table["condition"] == "strip", "")  # its change is 0 by definition
    return curve, table


def main(args: argparse.Namespace) -> None:
    run = common.saved(args, args.files)
    if run is None:
        episodes = common.episodes(args.files)
        episodes = [wrap_thoughts(e) for e in episodes] if args.wrap_thoughts or not args.files else episodes
        run = common.replay(args, episodes, args.out / "run", 8, conditions=CONDITIONS, keep_reasoning=True)
    if missing := {*CONDITIONS} - {*run.provenance["conditions"]}:
        raise pl.PlanlensError(f"this run lacks the conditions {', '.join(sorted(missing))}: give the transcripts")

    curve, table = changes_from_strip(run)
    report = pl.Report("Strict stripping")
    common.describe(report, run)
    if "SmolLM2" in run.provenance["model"]:
        report.note("SmolLM2 is not a reasoning model. It only reads this reasoning, as it would any text.")
    at_one = table[table["offset"] == table["offset"].min()].set_index("condition")
    for name, control in CONTROLS.items():
        bare, controlled = at_one.loc[name], at_one.loc[f"{control} vs {name}"]
        report.text(
            f"At +{bare['offset']:.0f}, {name} takes the distance from {at_one['mean']['strip']:.3g} to "
            f"{bare['mean']:.3g} ({bare['percent']:+.0f}%). With the same text gone from both runs it is "
            f"{controlled['mean']:.3g} ({controlled['percent']:+.0f}%): {verdict(controlled)}."
        )
    report.text("The paper: R1-Distill-Llama-70B at +1 goes from 0.022 to 0.058 (+163%), and Llama by +4.8%.")
    report.figure("strict", pl.plot_decay(curve.query("offset <= 8")), "Mean over layers, with 95% intervals.")
    shown = table.query("offset in [1, 2, 3, 5]").sort_values("offset", kind="stable")
    report.table(shown, "change is the paired difference from strip, low and high its 95% interval over tasks.")
    report.save(
        args.out,
        {"model": run.provenance["model"], "episodes": len(run.episodes), "distances": table},
        overwrite=args.overwrite,
    )
    print(shown.to_string(index=False))


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--wrap-thoughts", action="store_true", help="put each `Thought: …` in <think> tags first")
    common.run(main, parser)
