"""Plots of a probe's evaluation. Each takes and returns matplotlib axes."""

from typing import Any

from matplotlib.axes import Axes

from planlens.errors import PlanlensError
from planlens.probes.scores import bin_of
from planlens.report.plots import COLOURS, draw_band, label_layers, layer_places, new_axes

_AXES = {
    "auroc": "AUROC",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "r2": "R²",
    "r2_within_step": "R² with the step held fixed",
    "r2_controlled": "R² with step, task type and plan length fixed",
    "r2_of_step": "R² of the step itself",
}


def plot_probe_sweep(evaluation: Any, ax: Axes | None = None, *, metric: str = "auroc") -> Axes:
    """One score of `evaluate_probe` in each layer, with the baselines as level lines."""
    sweep = evaluation.sweep
    rows = sweep[sweep["metric"] == metric]
    if rows.empty or metric not in _AXES:
        raise PlanlensError(
            f"the sweep has no {metric!r}: use {', '.join(m for m in _AXES if m in {*sweep['metric']})}"
        )
    ax, places = new_axes(ax), layer_places(rows["layer"])
    draw_band(ax, rows["layer"].map(places), rows, "probe", 0, "value")
    if metric == "auroc" and len(null := sweep[sweep["metric"] == "auroc_shuffled"]):
        draw_band(ax, null["layer"].map(places), null, "shuffled labels", 7, "value")
    lines = evaluation.scores.query("metric == @metric and predictor not in ['probe', 'isotonic', 'shuffled']")
    for line, colour, dashes in zip(lines.itertuples(), COLOURS[1:], ["--", "-.", ":", (0, (5, 5))], strict=False):
        ax.axhline(line.value, color=colour, linestyle=dashes, linewidth=1.3, label=line.predictor.replace("_", " "))
    if metric.startswith("r2"):  # a layer that overfits can score far below zero, and would flatten the rest
        ax.axhline(0, color="0.6", linewidth=0.8)
        ax.set_ylim(max(ax.get_ylim()[0], min(-1.0, rows["value"].max() - 0.5)), 1.02)
    label_layers(ax.xaxis, places)
    ax.set(xlabel="Layer", ylabel=_AXES[metric])
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_reliability(result: Any, ax: Axes | None = None) -> Axes:
    """The reliability diagram of an evaluation or a transfer, in 10 bins. A marker's area follows its rows.

    Of three classes or more, it shows how often the likeliest class is the right one.
    """
    has_classes = "predicted" in result.predictions
    ax = new_axes(ax)
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    for name, colour in zip(["probe"] if has_classes else ["probe", "isotonic"], COLOURS, strict=False):
        rows = result.predictions[result.predictions["predictor"] == name]
        if has_classes:
            rows = rows.assign(active=rows["predicted"] == rows["label"])
        bins = rows.groupby(bin_of(rows["probability"].to_numpy()))
        x, y = bins["probability"].mean(), bins["active"].mean()
        ax.plot(x, y, color=colour, linewidth=1.3, label=f"{name}, ECE {result.score('ece', name):.3f}")
        ax.scatter(x, y, s=8 + 160 * bins.size() / len(rows), color=colour, zorder=3)
    if has_classes:
        ax.set(xlabel="Probability of the likeliest class", ylabel="Share of rows where that class is right")
    else:
        ax.set(xlabel="Predicted probability", ylabel="Share of rows that are active")
    ax.legend(frameon=False, fontsize="small")
    return ax
