"""`planlens inspect`."""

import json
from typing import Annotated, Any

from typer import Option

from planlens.cli.shared import Files, GuardAfter, Plan, episodes_from
from planlens.episodes.episode import Episode
from planlens.episodes.plans import describe_plan, mark_plan, move_plan_to_guard, parse_choice
from planlens.errors import PlanlensError


def inspect(
    files: Files = None,
    plan: Plan = None,
    guard_after: GuardAfter = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, one object for each episode.")] = False,
) -> None:
    """Show each episode's steps and plan. No model is loaded."""
    parse_choice(plan)
    lines = [_describe(episode, plan, guard_after) for episode in episodes_from(files)]
    if as_json:
        print(json.dumps(lines, indent=1))
        return
    for line in lines:
        print(f"{_one_line(line['id'])}: {line['format']}, {line['steps']} steps")
        if line["plan"] is not None:
            print(f"  plan, {line['plan_source']}: {_one_line(line['plan'])}")
        if line["problem"]:
            print(f"  cannot be replayed: {line['problem']}")
    print(f"{len(lines)} episodes, of which {sum(not line['problem'] for line in lines)} can be replayed.")


def _describe(episode: Episode, plan: str | None, guard_after: int | None) -> dict[str, Any]:
    found, problem = False, None
    try:
        episode, found = mark_plan(episode, plan), True
        if guard_after is not None:
            episode = move_plan_to_guard(episode, guard_after)
        if max(episode.offsets or [0]) < 1:
            problem = "its plan has no step after it"
    except PlanlensError as error:
        problem = str(error)
    return {
        "id": episode.id,
        "format": episode.format,
        "steps": len(episode.steps),
        "plan": episode.plan if found else None,
        "plan_source": describe_plan(episode) if found else None,
        "problem": problem,
    }


def _one_line(text: str) -> str:
    """Short, and with nothing that a terminal would act on."""
    line = "".join(c if c.isprintable() else " " for c in " ".join(text.split()))
    return line if len(line) <= 160 else line[:159] + "…"
