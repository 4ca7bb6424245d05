"""Write reference.md from the public names and the command."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import planlens as pl
from planlens.agents.own_loop import LoopPolicy
from planlens.agents.portable import ReadyPolicy
from planlens.analyses.audit.explain import Explanation
from planlens.analyses.audit.explorer import Explorer
from planlens.analyses.audit.results import Audit
from planlens.analyses.carry_over import CarryOver
from planlens.analyses.companions.comparison import CompanionComparison
from planlens.analyses.companions.scoring import MonitorScores
from planlens.analyses.companions.training import CompanionTraining
from planlens.analyses.heads import HeadAttribution
from planlens.analyses.patching.sweep import PatchSweep
from planlens.analyses.replay.estimate import Cost
from planlens.analyses.stress.results import Stress
from planlens.cli import app
from planlens.companion.probe import Attachment
from planlens.companion.watch import Check, Watch
from planlens.pairing import PairedDiff
from planlens.primitives.attention import Patterns
from planlens.primitives.logit_lens import LogitLens
from planlens.primitives.measurement import Measured
from planlens.primitives.writes import Writes
from planlens.probes.results import Evaluation, Transfer
from planlens.prompts.step import StepPrompt
from planlens.prompts.table import StepPrompts
from planlens.report.result import Result

TOPICS = {
    "Episodes": ("episodes",),
    "Models, primitives and edits": ("models", "primitives", "storage", "edits", "pairing"),
    "Replay": ("analyses.replay",),
    "Probes": ("probes",),
    "Agents and the stress test": ("environments", "agents", "analyses.stress"),
    "Heads, steering and carry-over": ("analyses.head", "analyses.steering", "analyses.carry", "report.causal"),
    "Patching sweeps": ("analyses.patching", "report.circuit"),
    "The companion": ("companion", "analyses.companions"),
    "The audit": ("analyses.audit",),
    "Reports and errors": ("report.latex", "report.page", "report.plots", "errors"),
}


INTERNAL = {
    "answer",
    "end_step",
    "results",
    "pieces",
    "calls",
    "cut",
    "with_inline_reasoning",
    "Endpoint.count",
    "units",
}
RESULTS = [StepPrompts, StepPrompt, Measured, Writes, Patterns, LogitLens, PatchSweep, Result, PairedDiff]
RESULTS += [
    Cost,
    Evaluation,
    Transfer,
    Stress,
    ReadyPolicy,
    LoopPolicy,
    HeadAttribution,
    CarryOver,
    Watch,
    Check,
    Attachment,
]
RESULTS += [CompanionTraining, MonitorScores, CompanionComparison, Explanation, Audit, Explorer]


def entry(name: str) -> str:
    thing = getattr(pl, name)
    made_for_you = name.endswith(("Error", "Warning", "Context")) or name in ("Run", "Probe")
    return f"- `{name}{'' if made_for_you else arguments(thing)}`  \n  {opening(thing)}{members(thing)}"


def members(thing: Any) -> str:
    """A line for each method and property that has a docstring."""
    lines = []
    for name, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        ours = inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith("planlens.")
        hidden = name.startswith("_") or INTERNAL & {name, f"{thing.__name__}.{name}"}
        if ours and not hidden and inspect.getdoc(member):
            call = (arguments(member) or "()") if callable(member) else ""
            lines.append(f"\n  - `.{name}{call}`: {opening(member)}")
    return "".join(lines)


def opening(thing: Any) -> str:
    return " ".join(inspect.getdoc(thing).split("\n\n")[0].split())


def arguments(thing: Any) -> str:
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self" and p.name[0] != "_"]
    shown = [
        str(p.replace(annotation=p.empty)) if p.default is p.empty else f"{p.name}={short(p.default)}"
        for p in parameters
    ]
    first_keyword = next((i for i, p in enumerate(parameters) if p.kind is p.KEYWORD_ONLY), None)
    if first_keyword is not None:
        shown.insert(first_keyword, "*")
    return f"({', '.join(shown)})" if shown else ""


def short(value: Any) -> str:
    return repr(value) if len(repr(value)) <= 40 and "<" not in repr(value) else "…"


def commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        yield from (
            commands(command, f"{prefix} {name}") if hasattr(command, "commands") else [(f"{prefix} {name}", command)]
        )


def reference() -> str:
    lines = [
        "# Reference",
        "",
        "`help(pl.NAME)` and `planlens COMMAND --help` say more. A user's mistake raises `PlanlensError`, or exits 2.",
    ]
    for title, packages in TOPICS.items():
        lines += [
            "",
            f"## {title}",
            "",
            *(entry(n) for n in pl.__all__ if getattr(pl, n).__module__.removeprefix("planlens.").startswith(packages)),
        ]
    lines += ["", "## What they return", ""]
    lines += [f"- **{kind.__name__}**  \n  {' '.join(inspect.getdoc(kind).split())}{members(kind)}" for kind in RESULTS]
    found = dict(commands(typer.main.get_command(app), "planlens"))
    options = {
        name: {p.opts[0]: p for p in command.params if p.opts[0].startswith("--")} for name, command in found.items()
    }
    shared = list(options["planlens replay"])[list(options["planlens replay"]).index("--model") :]

    def table(chosen: Any) -> list[str]:
        return [
            "",
            "| Option | Default | |",
            "|---|---|---|",
            *(f"| `{p.opts[0]}` | {p.default or ''} | {p.help} |" for p in chosen),
        ]

    lines += [
        "",
        "## Commands",
        "",
        "Those that run a model take these options:",
        *table(options["planlens replay"][o] for o in shared),
    ]
    for name, command in found.items():
        own = [p for flag, p in options[name].items() if flag not in shared or "--remote" not in options[name]]
        lines += ["", f"### `{name}`", "", command.help, *table(own)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
