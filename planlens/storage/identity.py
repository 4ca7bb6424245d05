"""Telling whether a user's policy, monitor or environment is the one that a stopped run used.

One that has a `planlens_identity` is known by that value alone. Any other is described by looking into it.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

from planlens.hashing import digest
from planlens.storage.activations import Activations

DECLARED = "planlens_identity"
ADDED = {"added": True}  # for a field that a release added: at its default, earlier runs still resume
_DEEPEST = 40  # objects within objects


class Identity:
    """`description` holds the source of the user's own code, with the values that it holds and the globals it names.

    Our code and a library's are known by name, so that a run resumes after an upgrade. What a library's objects and
    the user's modules hold is digested apart, as `inside`. `unseen` names an object that could not be looked into.
    """

    def __init__(self, thing: object) -> None:
        self.modules: set[str] = set()  # of the user's own code that was met, if it declares no identity
        self.unseen: str | None = None
        self._inside: list[Any] = []
        self._within: list[int] = []
        self.description = self._describe(thing)
        self.inside = digest(self._inside) if self._inside or self.unseen else None

    @property
    def is_users(self) -> bool:
        return bool(self.modules)

    def _describe(self, thing: Any) -> Any:
        if isinstance(thing, str | int | float | None):
            return thing
        if id(thing) in self._within:
            return "itself"
        self._within.append(id(thing))
        try:
            return self._object(thing)
        finally:
            self._within.pop()

    def _each(self, *values: Any) -> list[Any]:
        return [self._describe(value) for value in values]

    def _object(self, thing: Any) -> Any:
        owner = getattr(thing, "__self__", None) if inspect.ismethod(thing) else thing
        if inspect.getattr_static(owner, DECLARED, None) is not None and not inspect.isclass(owner):
            return [getattr(thing, "__name__", ""), self._describe(getattr(owner, DECLARED))]
        if isinstance(thing, Mapping | list | tuple | set | frozenset):
            items = self._each(*(thing.items() if isinstance(thing, Mapping) else thing))
            return digest(sorted(items, key=str) if isinstance(thing, set | frozenset) else items)
        if isinstance(thing, slice | range | bytes | PurePath | re.Pattern):
            return repr(thing)
        if isinstance(thing, functools.partial):
            return self._each(thing.func, thing.args, thing.keywords)
        if inspect.ismethod(thing):
            return self._each(thing.__func__, thing.__self__)
        if inspect.ismodule(thing) or not _is_users(thing):
            return self._library_object(thing)
        self.modules.add(getattr(thing, "__module__", None) or "__main__")
        if inspect.isfunction(thing):
            return self._function(thing)
        if inspect.isclass(thing):
            bases = [vars(base) for base in thing.__mro__ if _is_users(base)]
            members = [{k: v for k, v in base.items() if k[:2] != "__" or callable(v)} for base in bases]
            return [_source(thing), self._each(*members)]  # type: ignore[arg-type]
        if not hasattr(thing, "__dict__"):
            self._look_inside(thing)
        return self._each(type(thing), getattr(thing, "__dict__", None))

    def _function(self, function: FunctionType) -> Any:
        names = _names(function.__code__)
        named = {name: function.__globals__[name] for name in names if name in function.__globals__}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        for module in [value for value in (*named.values(), *cells) if inspect.ismodule(value) and _is_users(value)]:
            self.modules.add(module.__name__)
            self._inside.append(self._describe({name: vars(module)[name] for name in names if name in vars(module)}))
        source = _source(function) or self._each(*_constants(function.__code__))
        return [source, self._each(function.__defaults__, function.__kwdefaults__, cells, named)]

    def _library_object(self, thing: Any) -> Any:
        if inspect.isclass(thing) or inspect.isroutine(thing) or inspect.ismodule(thing):
            if (wrapped := getattr(thing, "__wrapped__", None)) and _is_users(wrapped):  # as under functools.cache
                self._inside.append(self._describe(wrapped))
            return getattr(thing, "__name__", "")
        is_ours = type(thing).__module__.startswith("planlens.")
        if is_ours and hasattr(thing, "_identity"):
            return thing._identity()
        if is_dataclass(thing) or isinstance(thing, Activations):
            values = {key: value for key, value in vars(thing).items() if key not in ("_file", "_account")}
            for field in fields(thing) if is_dataclass(thing) else ():
                if field.metadata == ADDED and values[field.name] == field.default:
                    del values[field.name]
            return [type(thing).__name__, self._each(values)]
        for method in ("tolist", "to_json"):  # arrays, tensors and tables
            if callable(getattr(thing, method, None)):
                return digest(getattr(thing, method)())
        is_machinery = inspect.isdatadescriptor(thing) or type(thing).__module__ == "_abc"  # of a class, and no value
        if not (is_ours or is_machinery):
            self._look_inside(thing)
        name = getattr(thing, "name", None)  # a model's
        return name if isinstance(name, str) else type(thing).__name__

    def _look_inside(self, thing: Any) -> None:
        """By the protocol that `copy` uses, which locks, files and connections refuse. Nothing is pickled."""
        try:
            if len(self._within) > _DEEPEST or hasattr(thing, "state_dict"):  # a model's weights are too many
                raise TypeError
            reduced = thing.__reduce_ex__(4)
        except Exception:
            self.unseen = self.unseen or type(thing).__name__
        else:
            parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
            self._inside.append(self._describe(parts))


def _is_users(thing: Any) -> bool:
    owner = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
    module = thing.__name__ if inspect.ismodule(thing) else str(getattr(owner, "__module__", None) or "builtins")
    installed = re.search(r"(site|dist)-packages", getattr(sys.modules.get(module), "__file__", None) or "")
    return not (installed or module.partition(".")[0] in {"planlens", *sys.stdlib_module_names})


def _names(code: CodeType) -> list[str]:
    nested = [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]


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
