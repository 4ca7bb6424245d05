"""The confound of reasoning traces: a thought may repeat the plan, and so hide the effect of removing it."""

import re

import common
import pandas as pd
import reasoning as reasoning_recipe

import planlens as pl
from papers.plans_parts import Plot, put_carried, put_distance, put_win_rate
from papers.plans_study import Study, has_reasoning
from papers.side_by_side import SideBySide


def reasoning(study: Study, table: SideBySide) -> Plot:
    episodes = played_with_thinking(study) if study.switches else study.episodes
    if not has_reasoning(episodes):
        table.leave_out_rest("reasoning", "this model wrote no <think> block. Give a reasoning model as --model")
        return None
    put_win_rate(table, "thinking_won", episodes)
    steps = pd.DataFrame([line for episode in episodes for line in episode.meta["log"]])
    if "thought_cut" in steps:
        table.put("thoughts_cut", 100 * steps["thought_cut"].dropna().mean())
    is_empty = [not turn.reasoning.strip() for episode in episodes for turn in episode.turns]
    table.put("thoughts_empty", 100 * sum(is_empty) / len(is_empty), f"of {len(is_empty)} steps")

    # Every step, whatever --steps says, since the drift is at the late ones.
    run = study.replay(episodes, study.folder(study.first, "strict"), reasoning_recipe.CONDITIONS, steps=None)
    curve, changes = reasoning_recipe.changes_from_strip(run)
    last = curve.loc[curve["episodes"] >= len(run.episodes) / 2, "offset"].max()
    put_distance(table, "thinking_signal", curve, "strip", 1)
    put_distance(table, "late_signal", curve, "strip", last)
    put_distance(table, "strict_signal", curve, "strict_strip", 1)
    for offset, suffix in [(1, ""), (2, "_2")]:
        at = changes[changes["offset"] == offset]
        table.put_row(f"strict_gain{suffix}", at.query("condition == 'strict_strip'")[["percent"]], "percent")
        control = at.query("condition == 'no_reasoning vs strict_strip'")
        table.put_row(f"strict_control{suffix}", control[["percent"]], "percent")
    table.put_details(
        "reasoning", changes, "change is the paired difference from strip, and low and high its interval."
    )

    replayed = set(run.episodes["episode"])
    put_restatement(study, table, [episode for episode in episodes if episode.id in replayed])
    if study.switches:
        result = pl.transfer_probe(study.probe, *common.plan_signal(run), folds=min(5, len(run.episodes)))
        put_carried(table, "thinking", result)
    table.leave_out_rest("reasoning", "it needs a model with a switch for thinking, and --no-thinking")
    shown = curve[(curve["offset"] <= 8) & ~curve["condition"].str.contains("redact")]
    return pl.plot_decay(shown), "Stripping the plan alone, and with the earlier reasoning. The control is dashed."


def played_with_thinking(study: Study) -> list[pl.Episode]:
    options = study.folder(study.first, "thinking") | {"batch_size": study.args.batch_size}
    return pl.record(study.thinker, study.thinking_tasks, **options)


def put_restatement(study: Study, table: SideBySide, episodes: list[pl.Episode]) -> None:
    """At the first step after the plan: does the thought repeat the plan, and which of them does the action follow?"""
    step = study.first.guard_after
    episodes = [episode for episode in episodes if step < len(episode.steps) and episode.turns[step].action]
    if len(episodes) < 2:
        table.leave_out_rest("reasoning", "too few episodes act at the step after the plan")
        return
    pairs = list(zip(episodes, [*episodes[1:], episodes[0]], strict=True))

    def prompts(changed: list[pl.Episode], alone: bool = False) -> pl.StepPrompts:
        return pl.step_prompts(study.player, changed, steps=str(step), keep_reasoning=True, action_alone=alone)

    other_plans = [own.with_plan(other.plan) for own, other in pairs]
    other_thoughts = [with_thought_of(own, other, step) for own, other in pairs]
    variants = {"own": prompts(episodes), "plan": prompts(other_plans), "thought": prompts(other_thoughts)}
    variants |= {"own alone": prompts(episodes, True), "plan alone": prompts(other_plans, True)}
    # In one call, so that the variants share their work.
    labelled = [prompt.with_labels(variant=name) for name, some in variants.items() for prompt in some]
    scores = pl.logprobs(study.player, labelled, score="action")
    nats = scores.pivot(index="episode", columns="variant", values="logprob").reindex([own.id for own in episodes])
    rows = variants["own"].rows[["episode", "task_id"]].set_index("episode").reindex(nats.index)
    rows["lost_plan"] = nats["own"] - nats["plan"]
    rows["lost_thought"] = nats["own"] - nats["thought"]
    rows["lost_plan_alone"] = nats["own alone"] - nats["plan alone"]
    rows["restated"] = [100 * share_from(own.plan, own, step) for own, _ in pairs]
    rows["restated_control"] = [100 * share_from(other.plan, own, step) for own, other in pairs]
    for name in ("restated", "restated_control", "lost_plan_alone", "lost_plan", "lost_thought"):
        table.put_row(name, common.task_mean(rows.reset_index(), name), "mean", f"{len(rows)} episodes")


def with_thought_of(own: pl.Episode, other: pl.Episode, step: int) -> pl.Episode:
    """`own`, with all that comes before the step's action taken from `other`."""
    messages, theirs = list(own.messages), other.messages[other.steps[step]]
    turn = messages[own.steps[step]]
    messages[own.steps[step]] = turn.splice(0, action_start(turn), theirs.content[: action_start(theirs)])
    return own.with_messages(messages)


def action_start(turn: pl.Message) -> int:
    return turn.ranges("action")[0][0]


def share_from(plan: str, episode: pl.Episode, step: int) -> float:
    """The share of the thought's word triples that are in the plan, and in no text before the plan."""
    thought = triples(episode.turns[step].reasoning)
    earlier = triples(" ".join(m.content for m in episode.messages[: episode.steps[step]] if "plan" not in m.tags))
    return len(thought & triples(plan) - earlier) / max(1, len(thought))


def triples(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], strict=False))
