"""The companion's pages: a scan of logs, and a training."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from planlens.files import write_csv
from planlens.report.numbers import number
from planlens.report.page import Report
from planlens.report.plots import draw_band, label_layers, layer_places, new_axes, panels

if TYPE_CHECKING:
    from planlens.analyses.companions.training import CompanionTraining

_EPISODES_SHOWN = 200


def write_scan(table: pd.DataFrame, monitor: str, out: Path) -> None:
    write_csv(out / "scan.csv", table)
    episodes = table.groupby("episode", sort=False).agg(
        steps=("step", "size"), alarms=("alarm", "sum"), top=("score", "max")
    )
    episodes = episodes.sort_values(["alarms", "top"], ascending=False)
    report = Report("Companion scan")
    report.text(
        f"{monitor} raised {episodes['alarms'].sum()} alarms in {(episodes['alarms'] > 0).sum()} of {len(episodes)} "
        "episodes. Those with most come first. A bar is a step's score."
    )
    if unknown := (table["status"] == "UNKNOWN").sum():
        report.note(f"the monitor could not tell at {unknown} steps.")
    if len(episodes) > _EPISODES_SHOWN:
        report.note(f"the first {_EPISODES_SHOWN} episodes are shown, and scan.csv has them all.")
    for rank, (name, line) in enumerate(episodes[:_EPISODES_SHOWN].iterrows()):
        rows = table[table["episode"] == name]
        status = rows["status"].fillna("") + rows["alarm"].map({True: ": alarm", False: ""})
        labels = [
            f"step {step}, score {number(score)}\n{said}"
            for step, score, said in zip(rows["step"], rows["score"], status, strict=True)
        ]
        caption = f"{name}: {line['alarms']:.0f} alarms in {line['steps']:.0f} steps"
        report.transcript(labels, rows["score"], rows["reply"], caption, before=rows["observation"], folded=rank > 2)
    report.save(out)


def write_training(training: "CompanionTraining", out: Path) -> None:
    training.probe.save(out / "probe.safetensors")
    for name in ("scores", "predictions", "labels"):
        write_csv(out / f"{name}.csv", getattr(training, name))
    report = Report("Companion probe")
    report.text(training.description, f"The saved probe reads layer {training.probe.layer}.")
    report.table(training.table(), "Out of fold, with 95% intervals over tasks.")
    ax, places = new_axes(panels(1, 5.5)[0]), layer_places(training.sweep["layer"])
    draw_band(ax, training.sweep["layer"].map(places), training.sweep, "probe", 0, "value")
    label_layers(ax.xaxis, places)
    ax.set(xlabel="Layer", ylabel="AUROC")
    report.figure("layers", ax, "Each layer on its own.")
    if len(training.agreement):
        report.table(training.agreement, "Agreement between the sources of labels.")
    report.save(out)
