"""Telling whether a user's policy, monitor or environment is the one that a stopped run used."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import PurePath
from types import CodeType
from typing import Any

from planlens.agents.endpoint import Endpoint
from planlens.hashing import digest
from planlens.probes.probe import Probe
from planlens.storage.activations import Activations


def describe_code(thing: Any, within: frozenset[int] = frozenset()) -> Any:
    """The source of the user's own code, with the values that it holds and the globals that it names.

    Our code and a library's are known by name, so that a run resumes after an upgrade.
    """
    if isinstance(thing, str | int | float | None):
        return thing
    if id(thing) in within:
        return "itself"

    def inner(*values: Any) -> list[Any]:
        return [describe_code(value, within | {id(thing)}) for value in values]

    if isinstance(thing, Mapping | list | tuple | set | frozenset):
        items = inner(*(thing.items() if isinstance(thing, Mapping) else thing))
        return digest(sorted(items, key=str) if isinstance(thing, set | frozenset) else items)
    if isinstance(thing, slice | range | bytes | PurePath | re.Pattern):
        return repr(thing)
    if isinstance(thing, functools.partial):
        return inner(thing.func, thing.args, thing.keywords)
    if inspect.ismethod(thing):
        return inner(thing.__func__, thing.__self__)
    if isinstance(thing, Probe | Endpoint):
        return inner(thing.weights, thing.bias, thing.layer) if isinstance(thing, Probe) else thing.provenance()
    if inspect.ismodule(thing) or not _is_users(thing):
        return _library_object(thing, inner)
    if inspect.isfunction(thing):
        named = {name: thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__}
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return [
            _source(thing) or inner(*_constants(thing.__code__)),
            inner(thing.__defaults__, thing.__kwdefaults__, cells, named),
        ]
    if inspect.isclass(thing):
        members = [
            {k: v for k, v in vars(base).items() if k[:2] != "__" or callable(v)}
            for base in thing.__mro__
            if _is_users(base)
        ]
        return [_source(thing), inner(*members)]  # type: ignore[arg-type]
    return inner(type(thing), getattr(thing, "__dict__", None))


def _library_object(thing: Any, inner: Any) -> Any:
    if inspect.isclass(thing) or inspect.isroutine(thing) or inspect.ismodule(thing):
        return getattr(thing, "__name__", "")
    if is_dataclass(thing) or isinstance(thing, Activations):
        return [type(thing).__name__, inner(vars(thing))]
    for method in ("tolist", "to_json"):  # arrays, tensors and tables
        if callable(getattr(thing, method, None)):
            return digest(getattr(thing, method)())
    name = getattr(thing, "name", None)  # a model's
    return name if isinstance(name, str) else type(thing).__name__


def _is_users(thing: Any) -> bool:
    module = str(
        getattr(thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing), "__module__", None)
        or "builtins"
    )
    installed = re.search(r"(site|dist)-packages", getattr(sys.modules.get(module), "__file__", None) or "")
    return not (installed or module.partition(".")[0] in {"planlens", *sys.stdlib_module_names})


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _constants(code: CodeType) -> Iterator[Any]:
    """What stands for the source of a function that was typed in."""
    yield from (code.co_code, code.co_names)
    for constant in code.co_consts:
        yield from _constants(constant) if isinstance(constant, CodeType) else [constant]


@functools.lru_cache(256)
def _source(thing: Any) -> str | None:
    try:
        return inspect.getsource(thing)
    except (OSError, TypeError):
        return None
