"""Training the probe companion, and scoring it beside the baselines that it must beat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from planlens.analyses.companions import labels as labelling
from planlens.analyses.companions.labels import KEYS
from planlens.analyses.companions.scan import scan
from planlens.companion.monitors import RepetitionMonitor
from planlens.companion.probe import alarm_threshold
from planlens.episodes.episode import Episode
from planlens.episodes.io import read_episodes
from planlens.errors import PlanlensError
from planlens.hashing import digest
from planlens.models.load import load_model
from planlens.primitives.old import capture
from planlens.probes import scores
from planlens.probes.dataset import Dataset
from planlens.probes.evaluate import evaluate
from planlens.probes.fit import Method, out_of_fold
from planlens.probes.probe import Probe
from planlens.report.numbers import with_interval
from planlens.storage.activations import Activations

PENALTIES = (10.0, 100.0, 1000.0)  # on states scaled to unit variance
PROBE, TEXT = "probe", "repeated action"
_LAYERS = 8


@dataclass(frozen=True, eq=False, repr=False)
class CompanionTraining:
    """What `train_companion` gives.

    `probe` is fitted on every labelled step. `scores` are out of fold, by predictor and metric, with 95% intervals over
    tasks, and `predictions` are what they come from. `sweep` scores each layer. `labels` has a column for each source,
    `agreement` compares those, and `states` can be given again to train on other labels.
    """

    probe: Probe
    scores: pd.DataFrame
    predictions: pd.DataFrame
    sweep: pd.DataFrame
    labels: pd.DataFrame
    agreement: pd.DataFrame
    states: Activations

    def __repr__(self) -> str:
        return f"{self.description}\n{self.table().to_string(index=False)}"

    @property
    def description(self) -> str:
        """The data and the source of the labels, in a sentence."""
        rows = self.predictions
        return (
            f"{len(rows)} steps of {rows['episode'].nunique()} episodes, read by {self.probe.provenance['model']}; "
            f"{rows['label'].mean():.1%} are positive. Labels: {self.probe.training['labels']}."
        )

    def score(self, metric: str = "auroc", predictor: str = PROBE) -> float:
        """One value from `scores`."""
        found = self.scores[(self.scores["metric"] == metric) & (self.scores["predictor"] == predictor)]
        if found.empty:
            raise PlanlensError(f"there is no score {metric!r} for {predictor!r}: see .scores")
        return float(found["value"].iloc[0])

    def table(self) -> pd.DataFrame:
        """The scores as text, with a line for each predictor."""
        texts = [
            with_interval(v, low if m.startswith("au") else np.nan, high)
            for _, m, v, low, high in self.scores.to_numpy()
        ]
        table = self.scores.assign(text=texts).pivot(index="predictor", columns="metric", values="text")
        return (
            table.loc[self.scores["predictor"].unique(), self.scores["metric"].unique()]
            .rename_axis(columns=None)
            .reset_index()
        )


def train_companion(
    model: Any,
    episodes: Any,
    *,
    labels: Any = "loop",
    layers: Any = None,
    window: int = 10,
    false_alarm_rate: float = 0.05,
    folds: int = 5,
    states: Activations | None = None,
    seed: int = 0,
    progress: bool = True,
) -> CompanionTraining:
    """Fit logistic regression on the mean state of each reply's last `window` tokens. Folds keep a task together.

    Args:
        episodes: Transcripts, or what `record` gave.
        labels: `"loop"` (the action has already occurred twice), `"soon"` (the first such step comes within 3), a
            monitor such as an `LLMMonitor`, or a table or CSV file with episode, step and label. Of a list or a
            dictionary, the first trains the probe and the rest are compared with it.
        layers: Those to choose among, inside each fold. By default 8, evenly spaced.
        false_alarm_rate: The share of quiet steps that raise an alarm, in the scores that need a threshold.
        states: An earlier training's, so that the model does not read the episodes again.
    """
    if window < 1 or not 0 <= false_alarm_rate <= 1:
        raise PlanlensError("window must be at least 1, and false_alarm_rate from 0 to 1")
    model, episodes = load_model(model, lazy=True), [episode for episode in read_episodes(episodes) if episode.steps]
    sources = labelling.named_sources(labels)
    table = labelling.label_table(sources, episodes, model, seed, progress)
    target = table.iloc[:, 0].dropna()
    if min((target == 0).sum(), (target == 1).sum()) < folds:
        raise PlanlensError(
            f"{int(target.sum())} of {len(target)} labelled steps are positive, too few of one class for {folds} "
            "folds: add episodes, or use other labels"
        )
    fresh = states is None
    if states is None:
        spaced = np.unique(np.linspace(0, model.n_layers - 1, _LAYERS + 1).round().astype(int)[1:]).tolist()
        states = capture(
            model, episodes, layers=spaced if layers is None else layers, read=f"reply:{window}", progress=progress
        )
    source = digest([episode.to_dict() for episode in episodes], window, model.name)
    if states.provenance.setdefault("episodes", source if fresh else None) != source:
        raise PlanlensError("these states are of other episodes, another window or another model: leave them out")
    baselines = _baselines(episodes)
    keys = pd.MultiIndex.from_frame(states.rows[KEYS])
    labelled = states.select(keys.isin(target.index))
    keys = pd.MultiIndex.from_frame(labelled.rows[KEYS])
    labelled.rows = labelled.rows[[*KEYS, "task_id", "tokens"]].assign(text=baselines.pop("text")[keys].to_numpy())

    data = Dataset.of(labelled, target[keys].to_numpy(), layers, folds, "grouped", seed)
    method = Method.of(data, "logistic", PENALTIES, True, None)
    found = evaluate(data, method, 0, seed)
    fitted = {name: rows["score"].to_numpy() for name, rows in found.predictions.groupby("predictor")}
    values = {PROBE: fitted[PROBE], **{name: baselines[name][keys].to_numpy(float) for name in baselines}}
    values |= {"bag of words": fitted["bag_of_words"]} if "bag_of_words" in fitted else {}
    predictions = data.rows[KEYS].assign(fold=data.folds, label=data.labels > 0, **values)

    first = next(iter(sources.values()))
    training = {"labels": labelling.describe_source(first), "quiet_scores": _quiet_scores(data, found.probe)}
    return CompanionTraining(
        replace(found.probe, training=found.probe.training | training),
        _scores(predictions, list(values), data.groups, _onsets(episodes, target, first), false_alarm_rate, seed),
        predictions,
        found.sweep[found.sweep["metric"] == "auroc"].reset_index(drop=True),
        table.reset_index(),
        labelling.agreement(table),
        states,
    )


def _baselines(episodes: Sequence[Episode]) -> pd.DataFrame:
    action, reply = (
        scan(RepetitionMonitor(of=of), episodes, progress=False).set_index(KEYS) for of in ("action", "reply")
    )
    steps, text = action.index.get_level_values("step"), action["observation"] + "\n" + action["reply"]
    return pd.DataFrame({TEXT: action["score"], "repeated reply": reply["score"], "step index": steps, "text": text})


def _quiet_scores(data: Dataset, probe: Probe) -> list[float]:
    """The probabilities that the chosen layer and penalty give to held-out quiet steps, thinned to 1,000."""
    method = Method("logistic", (probe.training["alpha"],), True, 0.5)
    learner, active = method.learner(data, probe.layer), data.labels > 0

    def predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return learner.predict("logistic", method.alphas[0], train, test, active[train, None])[:, 0]

    quiet = probe._calibration.probability(out_of_fold(data, np.arange(len(active)), predict))[~active]
    count = min(1000, len(quiet))
    return np.quantile(quiet, np.arange(1, count + 1) / count - 1e-9, method="inverted_cdf").tolist()


def _onsets(episodes: Sequence[Episode], target: pd.Series, source: Any) -> pd.Series:
    """For each episode in trouble, the step at which that begins."""
    if isinstance(source, str) and source == "soon":
        loops = {episode.id: labelling.by_rule(episode, "loop") for episode in episodes}
        return pd.Series({name: values.argmax() for name, values in loops.items() if values.any()}, dtype=float)
    return target[target > 0].reset_index().groupby("episode")["step"].min()


def _scores(
    rows: pd.DataFrame, names: list[str], groups: np.ndarray, onsets: pd.Series, rate: float, seed: int
) -> pd.DataFrame:
    active, steps = rows["label"].to_numpy(), rows["step"].to_numpy()
    metrics: dict[tuple[str, str], scores.Metric] = {}
    opens = ~rows["episode"].duplicated().to_numpy()  # one row stands for each episode

    def by_episode(values: Any, how: str) -> np.ndarray:
        return pd.Series(values).groupby(rows["episode"]).transform(how).to_numpy(float)

    for name in names:
        values, alarm = rows[name].to_numpy(), np.zeros(len(rows), bool)
        for fold in rows["fold"].unique():  # each fold's threshold comes from the others
            held = (rows["fold"] == fold).to_numpy()
            alarm[held] = values[held] > alarm_threshold(values[~held & ~active], rate)
        first = by_episode(np.where(alarm & active, steps, np.nan), "min")
        caught, lead = np.isfinite(first), rows["episode"].map(onsets).to_numpy(float) - first
        metrics |= {
            (name, "auroc"): scores.auroc(active, values),
            (name, "auprc"): scores.average_precision(active, values),
            (name, "auroc_within_step"): scores.auroc_within(active, values, steps),
            (name, "caught"): scores.mean_of(caught, opens & (by_episode(active, "max") > 0)),
            (name, "lead_time"): scores.mean_of(lead, opens & caught),
            (name, "false_alarms_per_episode"): scores.mean_of(by_episode(alarm & ~active, "sum"), opens),
        }
    return scores.Bootstrap(groups, seed).table(metrics)
