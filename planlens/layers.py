"""Naming layers. Layer l is the output of block l, counted from 0, before the final norm."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from planlens.errors import PlanlensError

Layer = int | str
Layers = Layer | Iterable[Layer] | None  # one, several, or a text such as "5,15" or "paper"
EMBED, FINAL_NORM = "embed", "final_norm"

# Indices into Hugging Face's `hidden_states` of an 80-block model.
_PAPER = (0, 8, 16, *range(24, 57, 4), 64, 72, 80)


def resolve_layers(layers: Layers, blocks: int) -> list[Layer]:
    """The layers meant, in the model's order."""
    resolved: set[Layer] = set()
    for layer in listed("all" if layers is None else layers):
        if layer == "all":
            resolved.update(range(blocks))
        elif layer == "paper":
            scaled = [round(index * blocks / 80) for index in _PAPER]
            resolved.update(EMBED if i == 0 else FINAL_NORM if i == blocks else i - 1 for i in scaled)
        elif layer in (EMBED, FINAL_NORM) or (isinstance(layer, int) and 0 <= layer < blocks):
            resolved.add(layer)
        else:
            raise PlanlensError(
                f"unknown layer {layer!r}: this model has layers 0 to {blocks - 1} (no negative numbers), "
                f"{EMBED} and {FINAL_NORM}; 'all' and 'paper' name sets of them"
            )
    if not resolved:
        raise PlanlensError("give at least one layer")
    return sorted(resolved, key=layer_order)


def listed(layers: Any) -> list[Layer]:
    """One layer, several, or a comma-separated string of them, as a list."""
    if isinstance(layers, str):
        layers = [part.strip() for part in layers.split(",") if part.strip()]
    items = layers if isinstance(layers, Iterable) else [layers]
    return [_layer(item) for item in items]


def _layer(item: Any) -> Layer:
    is_number = isinstance(item, Integral) and not isinstance(item, bool)
    return int(item) if is_number or str(item).removeprefix("-").isdecimal() else str(item)


def layer_order(layer: Layer) -> float:
    return layer if not isinstance(layer, str) else -1 if layer == EMBED else float("inf")


def describe_layers(layers: Iterable[Layer]) -> str:
    """Such as `layers 0 to 29` or `layers embed, 5, 15`."""
    names = list(layers)
    first = names[0]
    if len(names) > 2 and isinstance(first, int) and names == list(range(first, first + len(names))):
        return f"layers {first} to {names[-1]}"
    return f"layer{'s' * (len(names) > 1)} {', '.join(map(str, names))}"


def pick_layers(wanted: Layers, held: list[Layer]) -> list[Layer]:
    """The layers asked for, out of those that were read."""
    picked = held if wanted is None else listed(wanted)
    for layer in picked:
        if layer not in held:
            raise PlanlensError(f"layer {layer!r} was not read: choose among {describe_layers(held)}")
    return picked
