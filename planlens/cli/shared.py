"""The arguments that several commands take."""

import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from planlens.episodes.episode import Episode
from planlens.episodes.examples import example_episodes
from planlens.episodes.io import iter_episodes, read_episodes
from planlens.errors import PlanlensError

Text = str | None
Out = Annotated[Path, Option(help="The folder to write to. A stopped run resumes from it.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that the folder holds.")]
KeepReasoning = Annotated[bool, Option("--keep-reasoning", help="Keep reasoning that the template drops.")]
Steps = Annotated[
    Text, Option(help="Only some steps, counted from 0: 10:50, ::5 for every fifth, or near-plan:3. Commas join them.")
]
CutMiddle = Annotated[
    bool, Option("--cut-middle", help="Where a step passes the window, keep its opening, plan and latest turns.")
]
Files = Annotated[
    list[Path] | None, Argument(metavar="[FILE]...", help="Files, folders or globs. With none, the example episodes.")
]
Format = Annotated[
    Text, Option(help="In place of detection: a format's name, or FILE.py:FUNCTION for your own reader.")
]
Plan = Annotated[
    str | None,
    Option(help="tag:NAME, step:N, regex:PATTERN, first-thought, plan-tool, numbered-list or with-revisions."),
]
GuardAfter = Annotated[
    int | None, Option(min=0, help="Move the plan into a guard exchange after this many steps (the paper: 2).")
]


def episodes_from(
    files: list[Path] | None, format: str | None, read: Callable[..., Any] = iter_episodes
) -> Iterable[Episode]:
    if files:
        return read(files, imported(format) if format and ":" in format else format)
    print("No file given: using the example episodes, which a script generated.", file=sys.stderr)
    return example_episodes()


def model_options(
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    remote: Annotated[bool, Option("--remote", help="Run the model on NDIF. Needs NDIF_API_KEY.")] = False,
    timeout: Annotated[float | None, Option(min=1, help="Seconds that one remote request may take.")] = None,
    backend: Annotated[Text, Option(help="transformer_lens (the default) or nnsight.")] = None,
    device: Annotated[Text, Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
    device_map: Annotated[Text, Option(help="Such as auto, for several GPUs.")] = None,
    dtype: Annotated[Text, Option(help="float32 (the default), bfloat16, float16 or auto.")] = None,
    compute: Annotated[Text, Option(help="float32: compute in it, on weights kept in a narrower --dtype.")] = None,
    memory: Annotated[
        Text, Option(help="Such as 2GB: the most that the weights may hold on the device. The rest stay on disk.")
    ] = None,
    revision: Annotated[Text, Option(help="A branch, tag or commit of the model.")] = None,
    tokenizer: Annotated[Text, Option(help="A name or folder, in place of the model's own.")] = None,
    template: Annotated[Path | None, Option(help="A chat template file, in place of the model's own.")] = None,
    chunk: Annotated[int | None, Option(min=1, help="The most tokens in one pass. Less saves memory.")] = None,
    context_window: Annotated[
        int | None, Option(min=1, help="The most tokens in a prompt, if less than the model's own window.")
    ] = None,
) -> dict[str, Any]:
    """The arguments of `load_model` that were given."""
    return {name: value for name, value in locals().items() if value}


def with_groups(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the options of each group, and pass it what the group returns under the group's name."""
    options = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def grouped(**given: Any) -> None:
            made = {name: groups[name](**{key: given.pop(key) for key in options[name]}) for name in groups}
            command(**given, **made)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        parameters = [*own, *(parameter for group in options.values() for parameter in group.values())]
        grouped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return grouped

    return decorate


def imported(name: str) -> Any:
    """The function that `FILE.py:NAME` or `MODULE:NAME` names."""
    place, _, attribute = name.strip().rpartition(":")
    try:
        names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except (FileNotFoundError, ModuleNotFoundError) as error:
        raise PlanlensError(f"cannot load {name} ({error}): give it as FILE.py:FUNCTION") from None
    if not callable(names.get(attribute)):
        raise PlanlensError(f"{place} defines no function {attribute!r}: check the name")
    return names[attribute]


def all_episodes(files: list[Path] | None, format: str | None) -> list[Episode]:
    return cast(list[Episode], episodes_from(files, format, read_episodes))
