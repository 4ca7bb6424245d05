"""Monitors on recorded episodes."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from planlens.agents.calls import Player, drive
from planlens.agents.server import ModelServer, server_of
from planlens.companion.watch import Companion, listening_of
from planlens.episodes.episode import Episode
from planlens.episodes.io import read_episodes
from planlens.episodes.turns import turns_of
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed
from planlens.primitives.old import capture
from planlens.progress import count_bar


def scan(
    monitor: Any,
    episodes: Any,
    *,
    model: Any = None,
    hits: int = 1,
    cooldown: int = 2,
    seed: int = 0,
    batch_size: int = 16,
    progress: bool = True,
) -> pd.DataFrame:
    """What a monitor would have said at each step, and where it would have raised an alarm.

    `model` reads the states for a probe, and is asked by an `LLMMonitor` that has none of its own.
    """
    companion, episodes = Companion(monitor, hits=hits, cooldown=cooldown), read_episodes(episodes)
    server, states = None if model is None else server_of(model), {}
    if companion._probes and server is None:
        raise PlanlensError("a probe needs the model that reads these episodes: give model= or --model")
    if server is not None and (listen := listening_of(companion, server)):
        assert isinstance(server, ModelServer)
        cache = capture(
            server.model, episodes, layers=[listen.layer], site=listen.site, read=listen.read, progress=progress
        )
        states = dict(zip(zip(cache.rows["episode"], cache.rows["step"], strict=True), cache.values[:, 0], strict=True))

    def watched(episode: Episode) -> Player[tuple[str, list[dict[str, Any]]]]:
        watch, lines = companion.watch(episode.task, model=server, seed=derive_seed(seed, episode.id)), []
        for step, turn in enumerate(turns_of(episode)):
            check = yield from watch.checking(turn, states.get((episode.id, step)))
            lines.append({"episode": episode.id} | asdict(check) | asdict(turn))
        return episode.id, lines

    by_id = {}
    with count_bar(len(episodes), "scan", progress) as bar:
        for name, lines in drive(map(watched, episodes), None, batch_size):
            by_id[name] = lines
            bar.update()
    table = pd.DataFrame([line for episode in episodes for line in by_id[episode.id]])
    if table.empty:
        raise PlanlensError("these episodes have no step, that is, no assistant turn: give others")
    if unknown := int(np.sum(table["status"] == "UNKNOWN")):
        warn(f"the monitor could not tell at {unknown} of {table['status'].count()} steps: see the column reason")
    return table.drop(columns=["response", "seconds"])
