"""The scores that need no model, which stand beside every monitor that is scored."""

from collections.abc import Sequence

import pandas as pd

from planlens.analyses.companions.labels import KEYS
from planlens.analyses.companions.scan import scan
from planlens.companion.monitors import RepetitionMonitor
from planlens.companion.production import ProductionRules
from planlens.companion.progress import ProgressMonitor
from planlens.companion.verdict import Monitor
from planlens.episodes.episode import Episode

MONITORS: dict[str, Monitor] = {
    "progress": ProgressMonitor(),
    "Gemini CLI's rules": ProductionRules("gemini-cli"),
    "OpenHands's rules": ProductionRules("openhands"),
    "repeated action": RepetitionMonitor(),
    "repeated reply": RepetitionMonitor(of="reply"),
}


def text_scores(episodes: Sequence[Episode]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By episode and step: each baseline's score with the step's `text`, and each monitor's alarms.

    `length` is the characters of the run so far.
    """
    scans = {name: scan(one, episodes, cooldown=0, progress=False).set_index(KEYS) for name, one in MONITORS.items()}
    steps = scans["progress"]
    text = steps["observation"] + "\n" + steps["reply"]
    table = pd.DataFrame({name: found["score"] for name, found in scans.items()})
    table["step index"] = steps.index.get_level_values("step")
    table["length"] = text.str.len().groupby("episode").cumsum()
    return table.assign(text=text), pd.DataFrame({name: found["alarm"] for name, found in scans.items()})
