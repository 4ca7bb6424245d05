"""Recording live episodes, and the stress test on them."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from planlens.agents.agent import Agent, settings
from planlens.agents.calls import Answer, Chat, Player, Server
from planlens.agents.context import Arm
from planlens.agents.journal import EPISODES, Journal, Record
from planlens.agents.loop import Play
from planlens.agents.results import Stress
from planlens.agents.sweep import Subject, Sweep, server_of
from planlens.environments.base import Environment, checked_tasks
from planlens.episodes.episode import Episode
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed, digest

Out = str | os.PathLike[str] | None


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
    agent = as_agent(agent)
    sweep = Sweep(agent_server(agent), ["none"], 1)
    result = _played(agent, tasks, sweep, runs, seed, Journal(out, sweep.server, batch_size, progress), overwrite)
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
    seed: int = 0,
    out: Out = None,
    batch_size: int = 16,
    overwrite: bool = False,
    progress: bool = True,
) -> Stress:
    """Play the same tasks, with the same seeds, under each context policy and budget.

    Args:
        agent: An `Agent`, or a model.
        tasks: Environments.
        policies: Names, functions, or a dictionary of either. By default `none`, `naive`, `plan_protected` and
            `plan_evicted`, and with a probe `probe_gated` and `timer`. Also `masking` and `summary`.
        budgets: One or several: a number of messages, or a text such as `"500 tokens"`.
        probe: The gate's probe, or its file. It needs `pilot` or `threshold`.
        pilot: Separate tasks, on which the threshold is set for each budget so that the gate fires at `rate`.
        threshold: The gate fires where the probe's value is under it.
        rate: Also the timer's rate, where no gate runs beside it.
        runs: Episodes of each task under each policy.
        out: A folder for the episodes, tables and report. A stopped run resumes from it.
        batch_size: Episodes under way at once.
    """
    agent = as_agent(agent)
    pilots = [] if pilot is None else subjects_of(agent, pilot, 1, seed)
    sweep = Sweep(agent_server(agent), policies, budgets, probe, pilots, threshold, rate)
    journal = Journal(out, sweep.server, batch_size, progress)
    return _played(agent, tasks, sweep, runs, seed, journal, overwrite).announced(journal.path)


def as_agent(agent: Any) -> Agent:
    return agent if isinstance(agent, Agent) else Agent(agent)


def agent_server(agent: Agent) -> Server:
    server = _NoModel() if agent.model is None else server_of(agent.model)
    if agent.mode == "choice" and not server.has_states:
        raise PlanlensError('choosing among commands needs log-probabilities: with an endpoint use mode="free"')
    return server


def subjects_of(agent: Agent, tasks: Any, runs: int, seed: int) -> list[Subject]:
    if runs < 1:
        raise PlanlensError("runs must be at least 1")
    found = checked_tasks(tasks)
    if agent.mode == "expert" and (lacking := [t for t in found if type(t).solution is Environment.solution]):
        raise PlanlensError(f"{lacking[0]!r} has no solution() for an expert to play: write one, or use a model")
    return [
        Subject(
            task.id + f", run {run}" * bool(run),
            task.id,
            digest(task.id, task.instructions, dict(task.meta), task.plan, task.guard_after, task.mode),
            {"environment": task.id, "run": run},
            functools.partial(_play, agent, task, derive_seed(seed, task.id, run)),
        )
        for task in found
        for run in range(runs)
    ]


def _play(agent: Agent, task: Environment, seed: int, server: Server, arm: Arm) -> Player[Record]:
    return Play(agent, server, task, arm, seed).run()


def _played(agent: Agent, tasks: Any, sweep: Sweep, runs: int, seed: int, journal: Journal, overwrite: bool) -> Stress:
    subjects = subjects_of(agent, tasks, runs, seed)
    if runs > 1 and not agent.temperature:
        warn("at temperature 0 the runs of a task differ only if its environment is random: give a temperature")
    provenance = sweep.server.provenance() | {"settings": settings(agent) | {"test": "live", "seed": seed}}
    sweep.run(journal, EPISODES, subjects, provenance, overwrite)
    return Stress(journal.records(EPISODES), provenance)


class _NoModel(Server):
    """An expert's."""

    has_states = False

    def answer(self, calls: Sequence[Any]) -> Sequence[Answer]:
        raise PlanlensError("this policy calls a model, and the expert has none: give the agent one")

    def count(self, chat: Chat) -> int:
        raise PlanlensError("a budget in tokens needs a tokenizer: give the agent a model")

    def provenance(self) -> dict[str, Any]:
        return {"model": "the environment's solution"}
