"""`planlens audit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import planlens as pl
from planlens.cli.shared import (
    Files,
    Format,
    GuardAfter,
    KeepReasoning,
    Out,
    Overwrite,
    Plan,
    Text,
    all_episodes,
    model_options,
    with_groups,
)
from planlens.errors import PlanlensError


@with_groups(model=model_options)
def audit(
    model: dict[str, Any],
    files: Files = None,
    out: Out = Path("planlens-audit"),
    check: Annotated[str, Option(help="Parts to check exactly at each step: a number, or all.")] = "3",
    tags: Annotated[Text, Option(help="Audit the text with these tags, in place of the usual parts.")] = None,
    budget: Annotated[
        int | None, Option(min=1, help="Derive a policy for prompts of this many tokens on average.")
    ] = None,
    layers: Annotated[Text, Option(help="Those over which distances are averaged; all by default.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Audit only the first episodes.")] = None,
    format: Format = None,
    plan: Plan = None,
    guard_after: GuardAfter = None,
    keep_reasoning: KeepReasoning = False,
    fit_window: Annotated[
        bool, Option("--fit-window", help="Keep the steps that fit the model's window, as an audit does by default.")
    ] = False,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the cost. Load and queue nothing.")] = False,
) -> None:
    """Find which parts of the context later steps need, and which can be dropped."""
    if budget and check == "0":
        raise PlanlensError("a policy needs some exact checks: leave out --budget, or give --check above 0")
    episodes = all_episodes(files, format)
    from planlens.analyses.audit.measure import describe_cost, prepare_cases
    from planlens.analyses.audit.results import POLICY, Audit
    from planlens.storage.folder import Folder

    loaded = pl.load_model(**model, lazy=True)
    options: dict[str, Any] = {"plan": plan, "guard_after": guard_after, "keep_reasoning": keep_reasoning}
    options |= {"check": int(check) if check.isdecimal() else check, "limit": limit}
    options["tags"] = tags.replace(",", " ").split() if tags else []
    if dry_run:
        cases, _ = prepare_cases(loaded, episodes, **options)
        return print(describe_cost(list(cases.values()), options["check"]))
    if budget:
        Folder(out, Audit._kind, overwrite).check(POLICY)
    result = pl.audit(loaded, episodes, layers=layers, out=out, overwrite=overwrite, **options)
    print(result)
    if budget:
        policy = result.policy(budget)
        result.save(out, policy=policy, overwrite=overwrite)
        print(f"{policy}\nPolicy: {out / POLICY}")
    print(f"Report: {out / 'report.html'}")
