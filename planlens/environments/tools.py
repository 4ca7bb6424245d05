"""A task whose tools are plain Python functions."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pydantic

from planlens.environments.base import Environment, Observation
from planlens.errors import PlanlensError

Function = Callable[..., Any]


class ToolTask(Environment):
    """The agent gets `task` and calls `tools` until it answers in words. `check(answer)` says if it succeeded.

    A tool's name, docstring and annotations make its schema. It returns text, a value for JSON, or an `Observation`,
    which can end the task or name `broken` rules. An exception that it raises goes to the agent as an error.
    Each episode plays a deep copy, so keep state on an object and give its methods: a global would be shared.
    """

    guard_after = None

    def __init__(
        self,
        id: str,
        task: str,
        tools: Iterable[Function],
        check: Callable[[str], bool | Observation],
        *,
        instructions: str = "",
        rules: Mapping[str, str] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        functions = list(tools)
        self.id = id
        self.instructions = instructions
        self.rules = dict(rules or {})
        self.meta = dict(meta or {})
        self.tools = [schema_of(function) for function in functions]
        self._task = task
        self._check = check
        self._functions = {function.__name__: function for function in functions}
        if len(self._functions) < len(functions) or not functions:
            raise PlanlensError(f"the task {id!r} needs one or more tools, each with a name of its own")

    def reset(self, seed: int) -> Observation:
        return Observation(self._task)

    def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        function = self._functions[name]
        try:
            result = function(**dict(_arguments_model(function).model_validate(arguments)))
        except Exception as error:
            return Observation(f"Error: {error}", valid=False)
        if isinstance(result, Observation):
            return result
        return Observation(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))

    def step(self, action: str) -> Observation:
        verdict = self._check(action)
        return verdict if isinstance(verdict, Observation) else Observation("", done=True, success=bool(verdict))


def schema_of(function: Function) -> dict[str, Any]:
    """The function as a tool in OpenAI's form."""
    parameters: dict[str, Any] = {"type": "object"} | _arguments_model(function).model_json_schema()
    for schema in (parameters, *parameters["properties"].values()):
        schema.pop("title", None)
    description = inspect.getdoc(function) or ""
    return {
        "type": "function",
        "function": {"name": function.__name__, "description": description, "parameters": parameters},
    }


def _arguments_model(function: Function) -> type[pydantic.BaseModel]:
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()) or inspect.iscoroutinefunction(function):
        raise PlanlensError(f"a tool must be a plain function or method with a name, not {function!r:.60}")
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {
        key: (hints.get(key, Any), ... if parameter.default is parameter.empty else parameter.default)
        for key, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    try:
        return pydantic.create_model(name, **fields)
    except (pydantic.PydanticUserError, NameError) as error:
        raise PlanlensError(f"the arguments of {name} have no JSON schema ({error}): give them plain types") from None
