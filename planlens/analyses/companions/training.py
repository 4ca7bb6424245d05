"""Training the probe companion, and scoring it beside the baselines that it must beat."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from planlens.analyses.companions import labels as labelling
from planlens.analyses.companions.baselines import MONITORS, text_scores
from planlens.analyses.companions.labels import KEYS
from planlens.analyses.resuming import in_batches, key_of, manifest_for
from planlens.companion.monitors import Combination
from planlens.companion.probe import ProbeMonitor, alarm_threshold
from planlens.companion.verdict import Monitor
from planlens.episodes.episode import Episode
from planlens.episodes.origin import origin_of
from planlens.episodes.outcome import succeeded
from planlens.errors import PlanlensError
from planlens.files import PathLike
from planlens.hashing import digest
from planlens.layers import Layers
from planlens.models.base import Model
from planlens.models.load import ModelLike, load_model
from planlens.primitives.capture import capture
from planlens.primitives.step_prompts import StepSource, episodes_in, step_prompts
from planlens.probes import scores
from planlens.probes.dataset import Dataset
from planlens.probes.evaluate import evaluate
from planlens.probes.method import Method
from planlens.probes.probe import Probe
from planlens.prompts.options import PromptOptions, takes_prompt_options
from planlens.prompts.table import StepPrompts
from planlens.report.numbers import with_interval
from planlens.report.page import Report
from planlens.report.plots import draw_band, label_layers, layer_places, new_axes, panels
from planlens.report.result import Result
from planlens.report.words import how_sure
from planlens.stats import withheld_notes
from planlens.storage.activations import Activations
from planlens.storage.folder import Folder, FolderKind, figures
from planlens.storage.work import Work, resuming

PENALTIES = (10.0, 100.0, 1000.0)  # on states scaled to unit variance
PROBE = "probe"
_LAYERS = 8


@dataclass(frozen=True, eq=False, repr=False)
class CompanionTraining(Result):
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
    notes: list[str]
    provenance: dict[str, Any]
    folder_kind = FolderKind(
        "training",
        "Companion probe",
        (
            "scores.csv",
            "predictions.csv",
            "labels.csv",
            "sweep.csv",
            "agreement.csv",
            "probe.safetensors",
            *figures("layers"),
        ),
    )

    def __repr__(self) -> str:
        table = self.table().to_string(index=False)
        return "\n".join([self.description, table, *withheld_notes(self.scores["withheld"])])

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

    def combination(self) -> Combination:
        """One monitor from the probe and the text monitors, weighted on the held-out predictions.

        Its threshold is 0.5 until `calibrate` sets another. `score_monitors` says whether it is worth having.
        """
        monitors: dict[str, Monitor] = {PROBE: ProbeMonitor(self.probe), **MONITORS}
        features = self.predictions[[*monitors, "step index", "length"]]
        scaler = StandardScaler().fit(features)
        fitted = LogisticRegression(max_iter=1000).fit(scaler.transform(features), self.predictions["label"])
        weights = fitted.coef_[0] / scaler.scale_
        intercept = float(fitted.intercept_[0] - weights @ scaler.mean_)
        return Combination(monitors, dict(zip(features, weights.tolist(), strict=True)), intercept)

    def table(self) -> pd.DataFrame:
        """The scores as text, with a line for each predictor."""
        texts = [
            with_interval(line.value, line.low if line.metric.startswith("au") else np.nan, line.high)
            for line in self.scores.itertuples()
        ]
        table = self.scores.assign(text=texts).pivot(index="predictor", columns="metric", values="text")
        in_order = table.loc[self.scores["predictor"].unique(), self.scores["metric"].unique()]
        return in_order.rename_axis(columns=None).reset_index()

    def files(self) -> dict[str, bytes]:
        return super().files() | {"probe.safetensors": self.probe.packed()}


@takes_prompt_options("plan", "guard_after", "shard")
def train_companion(
    model: ModelLike,
    episodes: StepSource,
    *,
    labels: Any = "loop",
    layers: Layers = None,
    window: int = 10,
    false_alarm_rate: float = 0.05,
    folds: int = 5,
    states: Activations | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Unpack[PromptOptions],
) -> CompanionTraining:
    """Fit logistic regression on the mean state of each reply's last `window` tokens. Folds keep a task together.

    Args:
        episodes: Transcripts, or what `record` gave.
        labels: `"loop"` (the action has already occurred twice), `"soon"` (the first such step comes within 3), a
            monitor such as an `LLMMonitor`, a table or CSV file with episode, step and label, `"agentprocessbench"`
            for that data set's own labels, or AgentRx's JSON file of labels. Of a list or a dictionary, the
            first trains the probe and the rest are compared with it.
        layers: Those to choose among, inside each fold. By default 8, evenly spaced.
        false_alarm_rate: The share of quiet steps that raise an alarm, in the scores that need a threshold.
        states: An earlier training's, so that the model does not read the episodes again.
        out: A folder for the probe, the tables and the report. A stopped training resumes from it.
    """
    if window < 1 or not 0 <= false_alarm_rate <= 1:
        raise PlanlensError("window must be at least 1, and false_alarm_rate from 0 to 1")
    folder = Folder.at(out, CompanionTraining.folder_kind, overwrite)
    model = load_model(model, lazy=True)
    seed = options["seed"]
    given = episodes if isinstance(episodes, StepPrompts) else episodes_in(episodes)
    episodes = [episode for episode in episodes_in(given)[: options["limit"]] if episode.steps]
    work = None
    sources = labelling.named_sources(labels)
    table = labelling.label_table(sources, episodes, model, seed, progress, folder)
    target = table.iloc[:, 0].dropna()
    if min((target == 0).sum(), (target == 1).sum()) < folds:
        raise PlanlensError(
            f"{int(target.sum())} of {len(target)} labelled steps are positive, too few of one class for {folds} "
            "folds: add episodes, or use other labels"
        )
    source = digest([episode.to_dict() for episode in episodes], window, model.name)
    settings = {"labels": digest(target.to_json()), "rate": false_alarm_rate, "folds": folds, "seed": seed}
    notes: list[str] = []
    if states is None:
        spaced = np.unique(np.linspace(0, model.n_layers - 1, _LAYERS + 1).round().astype(int)[1:]).tolist()
        read_layers = model.layers("resid", spaced if layers is None else layers)
        prompts = step_prompts(model, given, progress=progress, **options)
        notes = prompts.notes
        provenance = {"layers": read_layers, "read": f"reply:{window}", "episodes": source, "settings": settings}
        states, work = _reply_states(model, prompts, model.provenance() | provenance, folder, progress)
    elif states.provenance.get("episodes") != source:
        raise PlanlensError("these states are of other episodes, another window or another model: leave them out")
    baselines, _ = text_scores(episodes)
    keys = pd.MultiIndex.from_frame(states.rows[KEYS])
    labelled = states.select(keys.isin(target.index))
    notes = [*notes, *_left_out(keys, target.index)]
    keys = pd.MultiIndex.from_frame(labelled.rows[KEYS])
    labelled.rows = labelled.rows[[*KEYS, "task_id", "tokens"]].assign(text=baselines.pop("text")[keys].to_numpy())

    data = Dataset(labelled, target[keys].to_numpy(), layers, folds, "grouped", seed)
    method = Method.of(data, "logistic", PENALTIES, True, None)
    found = evaluate(method, 0)
    keys = keys[data.kept]
    fitted = {name: rows["score"].to_numpy() for name, rows in found.predictions.groupby("predictor")}
    values = {PROBE: fitted[PROBE], **{name: baselines[name][keys].to_numpy(float) for name in baselines}}
    values |= {"bag of words": fitted["bag_of_words"]} if "bag_of_words" in fitted else {}
    predictions = data.rows[KEYS].assign(fold=data.folds, label=data.labels > 0, **values)

    first = next(iter(sources.values()))
    training = {"labels": labelling.describe_source(first)[1], **_quiet_scores(data, found.probe, episodes)}
    scored = _scores(predictions, list(values), data.groups, _onsets(episodes, target, first), false_alarm_rate, seed)
    result = CompanionTraining(
        replace(found.probe, training=found.probe.training | training),
        scored,
        predictions.iloc[np.argsort(data.kept)].reset_index(drop=True),
        found.sweep[found.sweep["metric"] == "auroc"].reset_index(drop=True),
        table.reset_index(),
        labelling.agreement(table),
        states,
        [*notes, *withheld_notes(scored["withheld"])],
        states.provenance | origin_of(episodes) | {"settings": settings},
    )
    return result.with_page(_page, work).saved_in(folder)


def _page(report: Report, result: CompanionTraining) -> None:
    aurocs = result.scores[result.scores["metric"] == "auroc"].set_index("predictor")[["value", "low", "high"]]
    rival = aurocs["value"].drop(PROBE).idxmax()
    is_ahead = aurocs.at[PROBE, "low"] > aurocs.at[rival, "value"]
    report.finding(
        "On tasks that it was not fitted on, the probe finds the labelled steps with an AUROC of "
        f"{how_sure(*aurocs.loc[PROBE])}.",
        f"The best baseline, {rival}, scores {how_sure(*aurocs.loc[rival])}, and the probe's interval "
        f"{'lies' if is_ahead else 'is not shown to lie'} above that score.",
    )
    rows = result.predictions
    report.record(steps=len(rows), episodes=rows["episode"].nunique(), share_positive=rows["label"].mean())
    report.record(layer=result.probe.layer, labels=result.probe.training["labels"])
    report.text(result.description, f"The saved probe reads layer {result.probe.layer}.")
    report.table(result.table(), "Out of fold, with 95% intervals over tasks.")
    ax = new_axes(panels(1, 5.4)[0])
    places = layer_places(result.sweep["layer"])
    draw_band(ax, result.sweep["layer"].map(places), result.sweep, "probe", 0, "value")
    label_layers(ax.xaxis, places)
    ax.set(xlabel="Layer", ylabel="AUROC")
    report.figure("layers", ax, "Each layer on its own.")
    if len(result.agreement):
        report.table(result.agreement, "Agreement between the sources of labels.")


def _left_out(with_state: pd.Index, with_label: pd.Index) -> list[str]:
    counts = {
        "they have no label": (~with_state.isin(with_label)).sum(),
        "the model read no reply for them": (~with_label.isin(with_state)).sum(),
    }
    return [f"{count} steps were left out, because {reason}." for reason, count in counts.items() if count]


def _reply_states(
    model: Model, prompts: StepPrompts, provenance: dict[str, Any], folder: Folder | None, progress: bool
) -> tuple[Activations, Work]:
    """A row for each step that has a reply."""
    replied = prompts.select([len(prompt.reply_ids) > 0 for prompt in prompts])
    by_episode = replied.by_episode()

    def read(names: list[str]) -> pd.DataFrame:
        some = [prompt for name in names for prompt in by_episode[name]]
        states = capture(model, some, layers=provenance["layers"], read=provenance["read"], progress=False)
        return states.rows[["episode"]].assign(state=list(states.values))

    manifest = manifest_for(prompts, {name: key_of(some) for name, some in by_episode.items()}, provenance)
    with resuming(folder, CompanionTraining.folder_kind, manifest) as work:
        work.fill(in_batches(read, model.backend), progress)
    rows = replied.rows.drop(columns=["condition", "changed"])
    return Activations(np.stack(work.table()["state"]), rows, provenance["layers"], provenance=provenance), work


def _quiet_scores(data: Dataset, probe: Probe, episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """What the chosen layer and penalty give, held out, to quiet steps (thinned to 1,000) and at most in each good run.

    A run is good if it succeeded, or, where its log does not say, if none of its steps is labelled as trouble.
    """
    (values,) = Method.of(data, "logistic", probe.training["alpha"], True, None).held_out(probe.layer).values()
    chances = probe.calibration.probability(values[:, 0])
    active = data.labels > 0
    count = min(1000, (~active).sum())
    steps = np.quantile(chances[~active], np.arange(1, count + 1) / count - 1e-9, method="inverted_cdf")
    runs = data.rows[["episode"]].assign(chance=chances, active=active).groupby("episode").max()
    outcomes = {episode.id: succeeded(episode) for episode in episodes}
    is_good = [not trouble if outcomes[name] is None else outcomes[name] for name, trouble in runs["active"].items()]
    return {"quiet_scores": steps.tolist(), "quiet_runs": sorted(runs["chance"][is_good].tolist())}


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
    metrics: dict[tuple[str, str], scores.RowMetric] = {}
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
    return scores.Bootstrap(groups, seed, folds=rows["fold"].to_numpy()).table(metrics)
