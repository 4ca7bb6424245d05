"""`record` and `stress`: tasks or transcripts, played under a sweep of policies."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from planlens.agents.agent import Agent, settings
from planlens.agents.policies import none, resolve_policies
from planlens.agents.server import server_of
from planlens.analyses.stress.journal import EPISODES, SCORES, Journal, Record
from planlens.analyses.stress.live import agent_server, live_subjects
from planlens.analyses.stress.offline import recorded_subjects
from planlens.analyses.stress.results import Stress
from planlens.analyses.stress.sweep import Sweep
from planlens.companion.watch import listening_of
from planlens.environments.base import Environment, checked_tasks
from planlens.episodes.episode import Episode
from planlens.episodes.plans import PlanChoice
from planlens.errors import PlanlensError, warn

Out = str | os.PathLike[str] | None


class Experiment:
    """Live if `tasks` are environments, and offline if they are transcripts."""

    def __init__(
        self, agent: Any, tasks: Any, pilot: Any, runs: int, plan: PlanChoice, guard_after: int | None, seed: int
    ) -> None:
        if isinstance(tasks, Iterable) and not isinstance(tasks, str | Mapping | list):
            tasks = list(tasks)
        self.is_live = isinstance(tasks[0] if isinstance(tasks, list) and tasks else tasks, Environment) or tasks == []
        self._provenance: Record = {"settings": {"test": "live" if self.is_live else "offline", "seed": seed}}
        if self.is_live:
            if plan is not None or guard_after is not None:
                raise PlanlensError(
                    "plan and guard_after are for transcripts: for live tasks, set the Agent's guard_after"
                )
            agent = agent if isinstance(agent, Agent) else Agent(agent)
            self.server, companion = agent_server(agent), agent.companion
            # Checked when the first episode starts, since it loads the model.
            listen = functools.cache(lambda: companion and listening_of(companion, self.server))
            self.subjects = live_subjects(agent, listen, tasks, runs, seed)
            self.pilots = [] if pilot is None else live_subjects(agent, listen, pilot, 1, seed)
            self._provenance["settings"] |= settings(agent)
            return
        if isinstance(agent, Agent) or runs != 1:
            raise PlanlensError(
                "these tasks are no Environments, and on transcripts nothing is played: give a model, and one run"
            )
        self.subjects, self._provenance["left_out"] = recorded_subjects(tasks, plan, guard_after, seed)
        self.pilots = [] if pilot is None else recorded_subjects(pilot, plan, guard_after, seed)[0]
        self.server = server_of(agent)
        if not self.server.has_states:
            raise PlanlensError("the offline test needs log-probabilities, which an endpoint lacks: load the model")

    def sweep(
        self, policies: Any, budgets: Any, probe: Any = None, threshold: float | None = None, rate: float = 0.3
    ) -> Sweep:
        named = resolve_policies(policies, probe is not None)
        if not self.is_live:  # every change is measured from the whole context
            named = {"none": none} | named
        return Sweep(self.server, named, budgets, probe, self.pilots, threshold, rate)

    def run(self, sweep: Sweep, out: Out, batch_size: int, overwrite: bool, progress: bool) -> Stress:
        journal, name = Journal(out, self.server, batch_size, progress), EPISODES if self.is_live else SCORES
        provenance = self.server.provenance() | self._provenance
        sweep.run(journal, name, self.subjects, provenance, overwrite)
        return Stress(journal.records(name), provenance)


def record(
    agent: Any,
    tasks: Any,
    *,
    runs: int = 1,
    seed: int = 0,
    out: Out = None,
    batch_size: int = 16,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Episode]:
    """Play each task with nothing evicted. `meta` of each episode has its `outcome` and a `log` of its steps.

    With `out`, they go to `out/episodes.jsonl` as they end, and a stopped run resumes from there.
    """
    experiment = Experiment(agent, checked_tasks(tasks), None, runs, None, None, seed)
    result = experiment.run(experiment.sweep("none", 1), out, batch_size, overwrite, progress)
    for note in result.faults:
        warn(note)
    return result.episodes


def stress(
    agent: Any,
    tasks: Any,
    *,
    policies: Any = None,
    budgets: Any = 4,
    probe: Any = None,
    pilot: Any = None,
    threshold: float | None = None,
    rate: float = 0.3,
    runs: int = 1,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    seed: int = 0,
    out: Out = None,
    batch_size: int = 16,
    overwrite: bool = False,
    progress: bool = True,
) -> Stress:
    """Play the same tasks, with the same seeds, under each context policy and budget.

    Given transcripts, it is the offline test: each recorded action is scored after the context that each policy leaves.

    Args:
        agent: An `Agent`, or a model.
        tasks: Environments, or anything that `read_episodes` takes.
        policies: Names, functions, or a dictionary of either. By default `none`, `naive`, `plan_protected` and
            `plan_evicted`, and with a probe `probe_gated` and `timer`. Also `masking` and `summary`.
        budgets: One or several: a number of messages, or a text such as `"500 tokens"`.
        probe: The gate's probe, or its file. It needs `pilot` or `threshold`.
        pilot: Separate tasks, on which the threshold is set for each budget so that the gate fires at `rate`.
        threshold: The gate fires where the probe's value is under it.
        rate: Also the timer's rate, where no gate runs beside it.
        runs: Episodes of each task under each policy.
        plan, guard_after: For transcripts, as in `replay`.
        out: A folder for the episodes, tables and report. A stopped run resumes from it.
        batch_size: Episodes under way at once.
    """
    experiment = Experiment(agent, tasks, pilot, runs, plan, guard_after, seed)
    sweep = experiment.sweep(policies, budgets, probe, threshold, rate)
    result = experiment.run(sweep, out, batch_size, overwrite, progress)
    for note in result.notes:
        warn(note)
    if out is not None:
        result.save(out)
    return result
