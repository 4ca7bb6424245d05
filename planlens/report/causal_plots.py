"""Plots of head attribution, steering and carry-over. Each takes and returns matplotlib axes."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from planlens.errors import PlanlensError
from planlens.report.plots import COLOURS, draw_band, new_axes
from planlens.storage.activations import column

_HEAD_VALUES = {"write": "Mean write", "share": "Share of all heads' writes", "attention": "Attention to the plan"}
_RUNS = {"visible": "in view", "late": "hidden late", "always": "hidden always", "deleted": "deleted"}


def plot_heads(heads: pd.DataFrame, ax: Axes | None = None, *, value: str = "write") -> Axes:
    """Draw an attribution's `heads` as a map by layer and head. `value` is `write`, `share` or `attention`."""
    grid = heads.assign(value=column(heads, value)).pivot(index="layer", columns="head", values="value")
    ax = new_axes(ax)
    top = float(np.abs(grid.fillna(0)).to_numpy().max()) or 1.0
    low, colours = (0.0, "viridis") if value == "attention" else (-top, "RdBu_r")
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap=colours, vmin=low, vmax=top, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=_HEAD_VALUES.get(value, value))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Head", ylabel="Layer")
    return ax


def plot_steering(table: pd.DataFrame, ax: Axes | None = None, *, value: str = "change") -> Axes:
    """Draw what `steer` gives: `change` or `damage` by strength, for each layer, with the random direction dashed."""
    ax, table = new_axes(ax), table.assign(mean=column(table, value)).sort_values("strength")
    for style, (layer, rows) in enumerate(table.groupby("layer")):
        given, random = (rows[rows["direction"] == kind] for kind in ("given", "random"))
        draw_band(ax, given["strength"], given if value == "change" else given[["mean"]], f"layer {layer}", style)
        ax.plot(random["strength"], random["mean"], "--", color=COLOURS[style % len(COLOURS)], linewidth=1)
    ax.plot([], [], "--", color="grey", linewidth=1, label="random")
    ax.axhline(0, color="grey", linewidth=0.5)
    change = "Change in success" if "success" in table else "Change in log-probability (nats a step)"
    labels = {"change": change, "damage": "Damage to fluent text (nats a token)"}
    ax.set(xlabel="Strength, in residual norms", ylabel=labels.get(value, value))
    ax.legend(frameon=False)
    return ax


def plot_carry_over(
    summary: pd.DataFrame, ax: Axes | None = None, *, span: str = "plan", value: str = "logprob"
) -> Axes:
    """Draw a carry-over's `summary` by offset.

    `value="logprob"` gives the recorded action's under each run, with the true plan. A distance, such as `"gap"`,
    gives a line for each text in the plan's place.
    """
    rows = summary[column(summary, "span") == span]
    if value == "logprob":
        lines = {name: rows.query(f"text == 'plan' and measure == 'logprob_{run}'") for run, name in _RUNS.items()}
    else:
        lines = dict(iter(rows[rows["measure"] == value].groupby("text", sort=False)))
    if rows.empty or not lines:
        raise PlanlensError(f"the summary has no {value!r} for the span {span!r}: see its span and measure columns")
    ax = new_axes(ax)
    for style, (label, some) in enumerate(lines.items()):
        draw_band(ax, some["offset"], some, label, style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    names = {"logprob": "Log-probability of the action (nats)", "gap": "Distance: hidden late to hidden always"}
    ax.set(xlabel="Steps from the plan", ylabel=names.get(value, f"Distance: {value}"), title=f"The {span} hidden")
    ax.legend(frameon=False)
    return ax
