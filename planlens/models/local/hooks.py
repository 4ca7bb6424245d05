"""PyTorch hooks that read a module's input or output, and may replace it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from planlens.models.engine.shipped.editing import primary, with_primary

See = Callable[[Any], Any]  # is shown a value, and gives another in its place or None


def attach_to(model: Any, path: str, side: str, see: See) -> Callable[[], None]:
    """Attach `see`, and give the function that removes it."""

    def after(module: Any, args: Any, output: Any) -> Any:
        new = see(primary(output))
        return None if new is None else with_primary(output, new)

    def before(module: Any, args: Any, kwargs: Any) -> Any:
        new = see(args[0] if args else kwargs["hidden_states"])
        return None if new is None else ((new, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": new})

    module = model.get_submodule(path)
    handle = (
        module.register_forward_hook(after)
        if side == "output"
        else module.register_forward_pre_hook(before, with_kwargs=True)
    )
    return handle.remove


@contextlib.contextmanager
def only_at(model: Any, path: str, rows: torch.Tensor) -> Iterator[None]:
    """Have a module that treats each position alone work on these rows, and give zeros at the others."""
    lengths = []

    def narrow(value: torch.Tensor) -> torch.Tensor:
        lengths.append(value.shape[1])
        return value[:, rows.to(value.device)]

    def widen(value: torch.Tensor) -> torch.Tensor:
        return value.new_zeros(len(value), lengths.pop(), value.shape[2]).index_copy_(1, rows.to(value.device), value)

    with contextlib.ExitStack() as hooks:
        hooks.callback(attach_to(model, path, "input", narrow))
        hooks.callback(attach_to(model, path, "output", widen))
        yield
