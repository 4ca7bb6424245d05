"""Plots of a patching sweep and of the logit lens. Each takes and returns matplotlib axes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from planlens.errors import PlanlensError
from planlens.report.plots import as_label, draw_band, label_layers, layer_places, new_axes

_MOST_LABELS = 32


def plot_sweep(sweep: Any, ax: Axes | None = None, *, direction: str | None = None) -> Axes:
    """Draw what `patch_sweep` gives as a heat map. With attribution it shows estimates, and dots the checked cells."""
    direction = direction or sweep.cells["direction"][0]
    is_estimate = "estimate" in sweep.cells
    grid = sweep.grid(direction, "estimate" if is_estimate else "effect")
    if "token" in sweep.cells:
        tokens = sweep.cells.drop_duplicates("position").set_index("position")["token"]
        grid = grid.rename(columns=lambda position: f"{position} {_shown(tokens[position])}")
    ax = _heat_map(new_axes(ax), grid, "Estimated share of the gap" if is_estimate else "Share of the gap")
    if is_estimate:
        rows, columns = np.nonzero(sweep.grid(direction).notna().to_numpy())
        ax.plot(columns, rows, ".", color="black", markersize=3)
    ax.set_title("Denoising: clean into corrupt" if direction == "denoise" else "Noising: corrupt into clean")
    return ax


def plot_logit_lens(lens: Any, ax: Axes | None = None, *, row: int = 0) -> Axes:
    """Draw one row of what `logit_lens` gives: the chosen tokens' rank by layer, or else each layer's top tokens.

    For heads it is a map of the first chosen token's logit.
    """
    top, chosen = (table[table["row"] == row] for table in (lens.top, lens.chosen))
    if top.empty or ("head" in top and chosen.empty):
        raise PlanlensError(f"there is nothing to draw for row {row}: check the row, and for heads choose a token")
    ax = new_axes(ax)
    if "head" in top:
        first = chosen[chosen["id"] == chosen["id"].iloc[0]]
        grid = first.pivot(index="layer", columns="head", values="logit")
        return _heat_map(ax, grid, f"Logit of {_shown(first['token'].iloc[0])}")
    places = layer_places(top["layer"])
    if len(chosen):
        for style, (_, lines) in enumerate(chosen.groupby("id", sort=False)):
            draw_band(ax, lines["layer"].map(places), lines, repr(lines["token"].iloc[0]), style, "rank")
        label_layers(ax.xaxis, places)
        ax.set(xlabel="Layer", ylabel="Rank (1 is the top)", yscale="log")
        ax.invert_yaxis()
        ax.legend(frameon=False)
        return ax
    top = top.assign(shade=np.exp(top["logprob"]) if "logprob" in top else top["logit"])
    shades, tokens = (
        top.pivot(index="layer", columns="rank", values=name).reindex(places) for name in ("shade", "token")
    )
    image = ax.imshow(shades, origin="lower", aspect="auto", cmap="Blues", vmin=0, alpha=0.6)
    ax.figure.colorbar(image, ax=ax, label="Probability" if "logprob" in top else "Logit")
    for (layer, rank), token in np.ndenumerate(tokens.to_numpy()):
        ax.text(rank, layer, _shown(token), ha="center", va="center", size=min(9, 180 / len(places)))
    label_layers(ax.yaxis, {layer: place for place, layer in enumerate(places)})
    ax.set_xticks(range(shades.shape[1]), list(shades.columns))
    ax.set(xlabel="Rank", ylabel="Layer")
    return ax


def _heat_map(ax: Axes, grid: pd.DataFrame, label: str) -> Axes:
    limit = float(np.nanmax(np.abs(grid.to_numpy()))) or 1.0
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=label)
    label_layers(ax.yaxis, {layer: place for place, layer in enumerate(grid.index)})
    if grid.columns.name == "head":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        shown = range(0, grid.shape[1], grid.shape[1] // _MOST_LABELS + 1)
        names = [str(grid.columns[i]) if grid.columns.name == "position" else as_label(grid.columns[i]) for i in shown]
        ax.set_xticks(shown, names, rotation=60, ha="right", rotation_mode="anchor", size="small")
    ax.set(xlabel=str(grid.columns.name).capitalize(), ylabel="Layer")
    return ax


def _shown(token: str) -> str:
    """With its white space visible."""
    return as_label(repr(token))
