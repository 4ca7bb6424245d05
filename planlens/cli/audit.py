"""`planlens audit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import planlens as pl
from planlens.cli.shared import Files, Format, GuardAfter, Plan, Text, all_episodes, model_options, with_groups
from planlens.errors import PlanlensError


@with_groups(model=model_options)
def audit(
    model: dict[str, Any],
    files: Files = None,
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("planlens-audit"),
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
    keep_reasoning: Annotated[bool, Option("--keep-reasoning", help="Keep reasoning that the template drops.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the report that the folder holds.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the cost. Load and queue nothing.")] = False,
) -> None:
    """Find which parts of the context later steps need, and which can be dropped."""
    if (out / "report.html").exists() and not (overwrite or dry_run):
        raise PlanlensError(f"{out} already holds a report: choose another folder, or replace it with --overwrite")
    if budget and check == "0":
        raise PlanlensError("a policy needs some exact checks: leave out --budget, or give --check above 0")
    episodes, loaded = all_episodes(files, format), pl.load_model(**model, lazy=True)
    options: dict[str, Any] = {
        "check": int(check) if check.isdecimal() else check,
        "tags": tags.replace(",", " ").split() if tags else [],
    }
    options |= {"plan": plan, "guard_after": guard_after, "limit": limit, "keep_reasoning": keep_reasoning}
    if dry_run:
        from planlens.analyses.audit.measure import describe_cost, prepare_cases

        return print(describe_cost(prepare_cases(loaded, episodes, **options)[0], options["check"]))
    result = pl.audit(loaded, episodes, layers=layers, **options)
    (out / "policy.json").unlink(missing_ok=True)
    result.save(out)  # first, so that a budget too small loses nothing
    print(result)
    if budget:
        result.save(out, policy=(policy := result.policy(budget)))
        print(f"{policy}\nPolicy: {out / 'policy.json'}")
    print(f"Report: {out / 'report.html'}")
