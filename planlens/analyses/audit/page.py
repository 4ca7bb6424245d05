"""The audit's page."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from planlens.report.numbers import number
from planlens.report.page import Report
from planlens.report.plots import as_label, draw_band, new_axes, panels

if TYPE_CHECKING:
    from planlens.analyses.audit.results import Audit

_EPISODES_SHOWN, _CHARACTERS_SHOWN = 5, 1200
_LABELS = {"need": "Need (nats)", "action_attention": "Attention"}


def fill_audit_report(report: Report, audit: "Audit") -> None:
    value = "need" if audit.steps["need"].notna().any() else "action_attention"
    names = audit.parts["episode"].unique()
    report.text(
        f"{audit.provenance['model']} read {len(names)} episodes in {len(audit.parts)} parts. A part's need is how "
        "much less likely the recorded action becomes without it, in nats, whether it is dropped or replaced by "
        f"neutral text of its length. That was measured at {audit.steps['checked'].mean():.0%} of the pairs of part "
        "and step, and is estimated from attention at the rest."
    )
    report.note("parts that are each safe to drop may not be safe together: measure a policy with planlens stress.")
    report.table(
        audit.kinds, "steps_needed is the last age at which a kind's need is over 0.1 nats, and oldest the last seen."
    )
    report.figure(
        "by_age",
        _plot_ages(audit.by_age, value),
        "Each point is a mean over at least 3 parts, if its kind has so many.",
    )
    for index, name in enumerate(names[:_EPISODES_SHOWN]):
        parts, steps = audit.parts[audit.parts["episode"] == name], audit.steps[audit.steps["episode"] == name]
        report.heading(f"Episode {name}")
        report.figure(f"episode-{index}", _plot_map(parts, steps, value), "A dot marks an exact check.")
        peaks = steps.sort_values(value).groupby("part").last().reindex(parts["part"])
        labels = [
            f"{part.part} {part.kind}, {part.tokens} tokens\n{number(most)} at step {step:.0f}"
            for part, most, step in zip(parts.itertuples(), peaks[value], peaks["step"], strict=True)
        ]
        texts = [
            text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]} […]" for text in parts["text"]
        ]
        shades = np.sqrt(peaks[value].clip(lower=0) / max(peaks[value].max(), 1e-9))
        report.transcript(
            labels, shades, texts, "Each part, shaded by the most that a later step needs it", folded=index > 0
        )
    if len(names) > _EPISODES_SHOWN:
        report.text(f"The first {_EPISODES_SHOWN} episodes are shown. parts.csv and steps.csv have them all.")


def _plot_ages(by_age: pd.DataFrame, value: str) -> Axes:
    ax = new_axes(panels(1, 6.5)[0])
    for style, (kind, rows) in enumerate(by_age.groupby("kind")):
        rows = rows[rows["count"] >= min(3, rows["count"].max())]
        draw_band(ax, rows["age"], rows, kind, style, value.removeprefix("action_"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Age in steps", ylabel=_LABELS[value])
    ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _plot_map(parts: pd.DataFrame, steps: pd.DataFrame, value: str) -> Axes:
    ax = Figure(figsize=(7, min(12, 1.2 + 0.13 * len(parts))), layout="constrained").subplots()
    grid = steps.pivot(index="part", columns="step", values=value).reindex(
        index=parts["part"], columns=range(steps["step"].max() + 1)
    )
    norm = PowerNorm(0.5, 0, max(steps[value].max(), 1e-9))
    image = ax.imshow(grid.clip(lower=0), aspect="auto", cmap="Oranges", norm=norm, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=_LABELS[value])
    ax.plot(*steps[steps["checked"]][["step", "part"]].to_numpy().T, ".", color="black", markersize=1.5)
    named = parts[:: len(parts) // 80 + 1]
    ax.set_yticks(named["part"], [as_label(f"{part.part} {part.kind}") for part in named.itertuples()], fontsize=7)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Step", facecolor="#eeeeee")
    return ax
