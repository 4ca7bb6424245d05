"""Labels for steps: from a stated rule, from a monitor, from a public data set, or from the user."""

import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from planlens.analyses.companions import public_labels as public
from planlens.analyses.companions.label_files import WORDS, given_labels
from planlens.analyses.companions.scan import scan
from planlens.companion.llm import LLMMonitor
from planlens.companion.monitors import parts_of
from planlens.episodes.episode import Episode
from planlens.episodes.turns import times_before
from planlens.errors import PlanlensError
from planlens.storage.folder import Folder
from planlens.storage.identity import Identity

HORIZON = 3
RULES = {
    "loop": "a step loops if its action has already occurred twice",
    "soon": f"before an episode's first looping step, one comes within the next {HORIZON}",
}
KEYS = ["episode", "step"]


def named_sources(sources: Any) -> dict[str, Any]:
    """One source of labels, a list of them or a dictionary, as a dictionary."""
    listed = sources if isinstance(sources, list | tuple) else [sources]
    named = dict(sources) if isinstance(sources, Mapping) else {describe_source(one)[0]: one for one in listed}
    if not named or (not isinstance(sources, Mapping) and len(named) < len(listed)):
        raise PlanlensError('give one source of labels, or several with different names: labels={"name": source}')
    return named


def label_table(
    sources: Mapping[str, Any],
    episodes: Sequence[Episode],
    model: Any,
    seed: int,
    progress: bool,
    folder: Folder | None = None,
) -> pd.DataFrame:
    """A column for each source, indexed by episode and step: 1 for trouble, 0 for none, NaN for no label.

    A model's labels take longer than all the rest, so they are kept under `folder`, and resume from there.
    """
    index = pd.MultiIndex.from_tuples([(e.id, step) for e in episodes for step in range(len(e.steps))], names=KEYS)
    columns = {}
    for name, source in sources.items():
        if isinstance(source, str) and source in RULES:
            columns[name] = pd.Series(np.concatenate([by_rule(episode, source) for episode in episodes]), index)
        elif _is_process_bench(source):
            columns[name] = pd.Series(public.process_bench_labels(episodes))
        elif _is_agent_rx(source):
            columns[name] = pd.Series(public.agent_rx_labels(Path(source).expanduser(), episodes))
        elif callable(source):
            kept: dict[str, Any] = {}
            if folder and any(isinstance(part, LLMMonitor) for part in parts_of(source)):
                kept = {"out": folder.path / f"labels-{Identity(source).digest[:8]}", "overwrite": folder.overwrite}
            verdicts = scan(source, episodes, model=model, seed=seed, progress=progress, **kept)
            columns[name] = verdicts.set_index(KEYS)["status"].str.lower().map(WORDS)
        else:
            columns[name] = given_labels(source, index)
    return pd.DataFrame(columns).reindex(index).astype(float)


def by_rule(episode: Episode, rule: str) -> np.ndarray:
    loops = np.array(times_before(episode.turns)) >= 2
    if rule == "loop":
        return loops.astype(float)
    steps, first = np.arange(len(loops)), int(loops.argmax()) if loops.any() else np.inf
    unknown = (steps >= first) | (steps >= len(loops) - HORIZON * was_capped(episode))
    return np.where(unknown, np.nan, steps >= first - HORIZON)


def was_capped(episode: Episode) -> bool:
    """Whether a limit may have ended the run, so that what would have followed its last steps is unknown.

    That is so unless its `outcome`, `result`, `success` or `exit_status` says that it ended by itself.
    """
    said = [episode.meta[key] for key in ("outcome", "exit_status", "result", "success") if key in episode.meta]
    ended = ("success", "failure", "correct", "incorrect", "submitted", "ok", "true", "1")
    return not (said and str(said[0]).lower() in ended)


def agreement(labels: pd.DataFrame) -> pd.DataFrame:
    """For each pair of sources, on the steps that both label."""
    lines = []
    for a, b in combinations(labels, 2):
        x, y = labels[[a, b]].dropna().to_numpy().T
        kappa = cohen_kappa_score(x, y) if len({*x, *y}) > 1 else np.nan
        shares = [np.mean(values) if len(x) else np.nan for values in (x == y, x, y)]
        lines.append((a, b, len(x), kappa, *shares))
    return pd.DataFrame(lines, columns=["a", "b", "steps", "kappa", "agreement", "positive_a", "positive_b"])


def describe_source(source: Any) -> tuple[str, str]:
    """Its name among other sources, and who made its labels."""
    if isinstance(source, str) and source in RULES:
        return source, f"by rule: {RULES[source]}"
    if isinstance(source, LLMMonitor):
        return "model-labelled", "model-labelled, by the LLM companion"
    if _is_process_bench(source):
        return "AgentProcessBench", public.PROCESS_BENCH_CREDIT
    if _is_agent_rx(source):
        return "AgentRx", public.AGENT_RX_CREDIT
    if callable(source):
        return getattr(source, "__name__", type(source).__name__), "by a monitor"
    return "user", "the user's"


def _is_process_bench(source: Any) -> bool:
    return isinstance(source, str) and source.lower() == public.PROCESS_BENCH


def _is_agent_rx(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".json")
