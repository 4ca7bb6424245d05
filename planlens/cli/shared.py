"""The arguments that several commands take."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planlens.episodes.episode import Episode
from planlens.episodes.examples import example_episodes
from planlens.episodes.io import read_episodes

Files = Annotated[
    list[Path] | None, Argument(metavar="[FILE]...", help="Transcripts. With none, the example episodes.")
]
Plan = Annotated[
    str | None,
    Option(help="tag:NAME, step:N, regex:PATTERN or first-thought. By default a tagged plan, else the first thought."),
]
GuardAfter = Annotated[
    int | None, Option(min=0, help="Move the plan into a guard exchange after this many steps (the paper: 2).")
]


def episodes_from(files: list[Path] | None) -> list[Episode]:
    if files:
        return read_episodes(files)
    print("No file given: using the example episodes, which a script generated.", file=sys.stderr)
    return example_episodes()
