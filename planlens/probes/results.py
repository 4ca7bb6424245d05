"""What an evaluation and a transfer give back, and the words for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planlens.errors import PlanlensError
from planlens.probes import scores
from planlens.probes.baselines import CLOCK, NEEDS
from planlens.probes.probe import Probe
from planlens.report.numbers import number, with_interval
from planlens.report.result import Result
from planlens.storage.activations import column
from planlens.storage.folder import Kind, figures

if TYPE_CHECKING:
    from planlens.report.page import Report

_METRICS = ["r2", "auroc", "precision", "recall", "f1", "brier", "ece"]


@dataclass(frozen=True, eq=False, repr=False)
class Scored(Result):
    """`scores` has a line for each predictor and metric, with its 95% interval. `predictions` has a line for
    each predictor and row. `tau` is the mean over folds, and `p_value` is for AUROC against shuffled labels.
    """

    scores: pd.DataFrame
    predictions: pd.DataFrame
    tau: float
    positive_share: float
    p_value: float
    provenance: dict[str, Any]
    _kind = Kind("probe", "Probe", ("scores.csv", "predictions.csv", *figures("reliability")))

    def __repr__(self) -> str:
        table = self.scores.pivot(index="predictor", columns="metric", values="value")
        table = table.reindex(index=self.scores["predictor"].unique(), columns=[m for m in _METRICS if m in table])
        shown = table.rename_axis(index=None, columns=None).to_string(float_format="{:.3f}".format, na_rep="–")
        return "\n".join([shown, *self.verdict])

    @property
    def verdict(self) -> list[str]:
        """What the scores mean, in sentences."""
        raise NotImplementedError

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        """The verdict."""
        return self.verdict

    def _fill(self, report: "Report") -> None:
        from planlens.probes.plots import plot_reliability
        from planlens.report.plots import panels

        report.table(self.table(), "Out of fold, with 95% intervals.")
        report.figure("reliability", plot_reliability(self, panels(1)[0]), "A marker's area follows its rows.")

    def score(self, metric: str, predictor: str = "probe") -> float:
        """One value from `scores`, or NaN where it was not measured."""
        return self._line(metric, predictor)[0]

    def table(self) -> pd.DataFrame:
        """The main scores as text with their intervals, a line for each predictor."""
        names = self.scores.loc[self.scores["metric"] == "auroc", "predictor"]
        return pd.DataFrame(
            {"predictor": name} | {m: self._text(m, name).replace(" (", "\n(") for m in _METRICS} for name in names
        )

    def _line(self, metric: str, predictor: str = "probe") -> tuple[float, float, float]:
        known = {*_METRICS, *self.scores["metric"], "r2_within_step", "r2_controlled", "r2_of_step"}
        if metric not in known or predictor not in {*self.scores["predictor"], *NEEDS, "shuffled"}:
            raise PlanlensError(f"there is no score {metric!r} for {predictor!r}: see .scores")
        found = self.scores[(self.scores["metric"] == metric) & (self.scores["predictor"] == predictor)]
        value, low, high = found[["value", "low", "high"]].to_numpy()[0] if len(found) else [np.nan] * 3
        return float(value), float(low), float(high)

    def _text(self, metric: str, predictor: str = "probe") -> str:
        return with_interval(*self._line(metric, predictor))

    def _classes(self) -> str:
        return f"A row is active where its label is above τ = {number(self.tau)}, as {self.positive_share:.0%} are."


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Scored):
    """A probe's out-of-fold scores beside its baselines', in `scores` and `predictions`.

    `sweep` scores each layer on its own. `chosen_layers` are those picked inside each fold, which the
    probe's scores use. `probe` is fitted on all the rows, for use on others.
    """

    sweep: pd.DataFrame
    chosen_layers: list[Any]
    probe: Probe
    held_fixed: list[str]
    _groups: np.ndarray

    @property
    def beats_clock(self) -> bool | None:
        """Whether the state explains anything with the step held fixed. None where steps are not known."""
        return None if CLOCK not in {*self.scores["predictor"]} else self._line("r2_within_step")[1] > 0

    @property
    def verdict(self) -> list[str]:
        said = [self._classes(), f"Out of fold, the probe's AUROC is {self._text('auroc')}."]
        if np.isfinite(self.p_value):
            chance = "is no better than" if self._line("auroc", "shuffled")[2] >= self.score("auroc") else "beats"
            said[-1] += f" It {chance} shuffled labels (p = {number(self.p_value)})."
        said += self._against_the_clock()
        for name, words in [("length_only", "The prompt's length alone"), ("bag_of_words", "A bag of words")]:
            if name not in {*self.scores["predictor"]}:
                said.append(f"There is no {name} baseline, since the rows have no {NEEDS[name]} column.")
            elif not self._line("auroc_gain", name)[1] > 0:
                said.append(f"{words} scores {self._text('auroc', name)}, and the probe is not clearly better.")
        training = self.probe.training
        if training["protocol"] == "paper":
            said.append(
                "These are the paper's folds: steps of one episode fall on both sides, which can inflate scores."
            )
        elif training["grouped_by"] is None:
            said.append("The rows have no episode column, so folds and intervals treat them as independent.")
        return said

    def _against_the_clock(self) -> list[str]:
        if self.beats_clock is None:
            return ["The rows have no offset or step column, so it is not known whether the probe is only a clock."]
        clock = f"The step alone scores an AUROC of {self._text('auroc', CLOCK)}"
        if np.isnan(self.score("r2_within_step")):
            return [f"{clock} and gives the labels exactly, so the probe is no better than a clock."]
        within = f"With the step held fixed, the state explains R² = {self._text('r2_within_step')} of what is left"
        if not self.beats_clock:
            fixed = len(self.probe.training["alphas"]) == 1
            advice = "A fixed penalty can overfit and miss what the state holds: let the folds choose among several."
            return [f"{clock}. {within}: the probe is no better than a clock.", *[advice] * fixed]
        said = [f"{clock}. {within}, so the state holds more than the step."]
        if not self._line("auroc_gain", CLOCK)[1] > 0:
            said.append("Even so, at telling active rows from the others the probe is no better than a clock.")
        if self.held_fixed:
            remains = "Something remains" if self._line("r2_controlled")[1] > 0 else "Nothing clearly remains"
            others = " and ".join(self.held_fixed)
            said.append(f"{remains} with {others} held fixed as well: R² = {self._text('r2_controlled')}.")
        return said

    def summary(self) -> dict[str, Any]:
        """The headline numbers."""
        return {
            **{metric: self.score(metric) for metric in [*_METRICS, "r2_within_step", "r2_controlled", "r2_of_step"]},
            **{f"{m}_{name}": self.score(m, name) for name in ["shuffled", *NEEDS] for m in ("auroc", "r2")},
            **{f"{m}_isotonic": self.score(m, "isotonic") for m in ("f1", "brier", "ece")},
            **{key: getattr(self, key) for key in ("p_value", "tau", "positive_share", "beats_clock", "chosen_layers")},
            "layer": self.probe.layer,
            "alpha": self.probe.training["alpha"],
            "rows": len(self._groups),
            "groups": int(self._groups.max()) + 1,
        }

    def lead_time(self, events: Mapping[Any, int | None], *, alarm: str = "inactive") -> pd.DataFrame:
        """How early each predictor warns, given the step at which each episode goes wrong, or None.

        The alarm is the first step that the predictor calls `"inactive"`, or `"active"`. `warned` is the share
        of events with an alarm at or before them, `lead_time` their mean lead in steps, and `false_alarms`
        the share of the episodes with no event that have an alarm.
        """
        if alarm not in ("active", "inactive"):
            raise PlanlensError(f'alarm must be "active" or "inactive", not {alarm!r}')
        if missing := [name for name in column(self.predictions, "episode").unique() if name not in events]:
            raise PlanlensError(f"episode {missing[0]!r} is not among the events: give its step, or None")
        metrics = {}
        for name, rows in self.predictions.groupby("predictor", sort=False):
            rings = (rows["probability"] > 0.5) == (alarm == "active")
            by_episode = rows.assign(alarm=column(rows, "step").where(rings), group=self._groups).groupby("episode")
            first, groups = by_episode["alarm"].min(), by_episode["group"].first().to_numpy()
            event = np.array([events[episode] for episode in first.index], dtype=float)
            lead, happens = event - first.to_numpy(float), ~np.isnan(event)
            metrics[name, "lead_time"] = scores.mean_of(lead, lead >= 0)
            metrics[name, "warned"] = scores.mean_of(lead >= 0, happens)
            metrics[name, "false_alarms"] = scores.mean_of(first.notna().to_numpy(), ~happens)
        return scores.Bootstrap(groups, self.probe.training["seed"]).table(metrics)


@dataclass(frozen=True, eq=False, repr=False)
class Transfer(Scored):
    """A probe's scores on states that it was not fitted on.

    The predictor `probe` is zero-shot, `isotonic` is recalibrated on the target's training folds, and `own`
    is the target's own probe, whose whole evaluation is `own`. `angle` is in degrees, between the probe and
    one fitted at the same `layer` of the target. `chance_angles` bound the central 95% for probes fitted to
    shuffled labels, and `random_angles` for random directions.
    """

    layer: Any
    angle: float
    chance_angles: tuple[float, float]
    random_angles: tuple[float, float]
    own: Evaluation

    @property
    def verdict(self) -> list[str]:
        chance = "better" if self.p_value < 0.05 else "no better"
        low, high = self.chance_angles
        aligned = "closer than" if self.angle < low else "no closer than"
        said = [
            self._classes(),
            f"Zero-shot at layer {self.layer}, the AUROC is {self._text('auroc')}, {chance} than chance "
            f"(p = {number(self.p_value)}). The target's own probe scores {self._text('auroc', 'own')}.",
            f"Isotonic recalibration takes F1 from {self._text('f1')} to {self._text('f1', 'isotonic')}.",
            f"The two directions are {self.angle:.1f}° apart, {aligned} chance: probes fitted to shuffled labels "
            f"lie {low:.1f}° to {high:.1f}° away.",
        ]
        if self.own.beats_clock is not None:
            more = "carries over more than" if self._line("correlation_within_step")[1] > 0 else "is no better than"
            said.append(
                f"The step alone scores {self._text('auroc', CLOCK)} on the target. With the step held fixed, the "
                f"probe's values correlate {self._text('correlation_within_step')} with the labels: it {more} a clock."
            )
        return said

    def summary(self) -> dict[str, Any]:
        """The headline numbers."""
        keys = ("p_value", "tau", "positive_share", "layer", "angle", "chance_angles", "random_angles")
        return {
            **{metric: self.score(metric) for metric in [*_METRICS, "correlation_within_step"]},
            **{f"auroc_{name}": self.score("auroc", name) for name in ["own", "shuffled", *NEEDS]},
            "f1_isotonic": self.score("f1", "isotonic"),
            **{key: getattr(self, key) for key in keys},
            **{key: self.own.summary()[key] for key in ("rows", "groups")},
        }
