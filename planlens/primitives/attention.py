"""`attention`: each head's attention to spans of the context."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from planlens.edits.directions import block_layers
from planlens.edits.kinds import Edits
from planlens.errors import PlanlensError
from planlens.layers import Layers
from planlens.models.engine.jobs import Reading
from planlens.models.load import ModelLike, load_model
from planlens.primitives import work
from planlens.primitives.inputs import Prompts, prompts_of
from planlens.prompts.marks import LABEL, Mark
from planlens.prompts.step import StepPrompt
from planlens.prompts.table import rows_of
from planlens.prompts.tree import Prompt
from planlens.prompts.where import Place, Where
from planlens.storage.activations import Activations


def attention(
    model: ModelLike,
    prompts: Prompts,
    to: str | Sequence[Place] | Callable[[StepPrompt], Sequence[np.ndarray]],
    *,
    layers: Layers = None,
    read: Place = "last",
    edits: Edits = None,
    progress: bool = True,
) -> Activations:
    """The share of each head's attention that goes to each span, as `values[row, layer, head, span]`.

    `to` lists the spans, such as `["span:plan", "observation"]`, or is a function that gives a prompt's spans as lists
    of positions. Spans may not overlap. The attention is that of the tokens `read`, averaged over them. No attention
    matrix is built, so this works on long prompts and on NDIF.
    """
    model = load_model(model, lazy=True)
    picked = block_layers(model, "heads", layers)
    where = Where.parse(read)
    listed = prompts_of(model, prompts)
    places = [to] if isinstance(to, str) else to
    spans = [places(p) if callable(places) else [p.positions(place) for place in places] for p in listed]
    reads = [prompt.positions(where) for prompt in listed]
    if where.each or not any(map(len, reads)) or not any(len(span) for some in spans for span in some):
        raise PlanlensError(f"no prompt has tokens both at read={where.text!r} and in these spans: check the tags")
    sequences = list(map(_labelled, work.sequences_of(model, listed, reads, None, edits), spans))
    reading = Reading([("heads", layer) for layer in range(max(picked) + 1)], spans=1 + max(map(len, spans)))
    groups = work.fold(sequences, work.tree_keys(listed)).values()
    parts: list[tuple[Sequence[int], np.ndarray]] = []
    for group, readout in work.run(model, groups, reading, "attention" if progress else None):
        is_read = group.slots >= 0
        shares = readout.extras["attention"][group.slots[is_read]][:, picked]
        parts.append((np.array(group.rows)[is_read].tolist(), shares[..., 1:]))  # label 0 is all the other tokens
    provenance = model.provenance() | {"read": where.text}
    return Activations(work.gathered(parts, len(listed)), rows_of(listed), picked, "attention", provenance)


def _labelled(sequence: Prompt, spans: Sequence[np.ndarray]) -> Prompt:
    labels = np.zeros(len(sequence.ids), int)
    for number, span in enumerate(spans, 1):
        positions = np.asarray(span, int)
        positions = positions[positions < len(labels)]
        if labels[positions].any():
            raise PlanlensError(f"span {number - 1} overlaps an earlier one: ask for them in separate calls")
        labels[positions] = number
    positions = np.flatnonzero(labels)
    return replace(sequence, marks=(*sequence.marks, Mark(LABEL, positions, labels[positions])))
