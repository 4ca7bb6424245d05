"""Write reference.md from the public names and the command."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import planlens as pl
from planlens.cli import app

TOPICS = {
    "Episodes": ("episodes",),
    "Models, primitives and edits": ("models", "primitives", "activations", "edits"),
    "Replay": ("runs", "pairing"),
    "Probes": ("probes",),
    "Agents and the stress test": ("environments", "serving", "agents"),
    "Heads, steering and carry-over": ("causal",),
    "The companion": ("companion",),
    "The audit": ("auditing",),
    "Reports and errors": ("report", "errors"),
}


def entry(name: str) -> str:
    thing = getattr(pl, name)
    bare = inspect.isclass(thing) and (
        issubclass(thing, BaseException) or name.endswith("Context") or name in ("Run", "Probe")
    )
    parameters = [] if bare else inspect.signature(thing).parameters.values()
    shown = [p.name if p.default is p.empty else f"{p.name}={short(p.default)}" for p in parameters]
    first_keyword = next((i for i, p in enumerate(parameters) if p.kind is p.KEYWORD_ONLY), None)
    if first_keyword is not None:
        shown.insert(first_keyword, "*")
    call = f"({', '.join(shown)})" * bool(shown)
    return f"- `{name}{call}`  \n  {' '.join(inspect.getdoc(thing).split(chr(10) * 2)[0].split())}"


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
            *(entry(n) for n in pl.__all__ if getattr(pl, n).__module__.split(".")[1] in packages),
        ]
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
