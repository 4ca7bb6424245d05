"""Live tasks as the subjects of a sweep."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from planlens.agents.agent import Agent
from planlens.agents.calls import Answer, Chat, Listen, Player, Server
from planlens.agents.context import Arm
from planlens.agents.loop import Play
from planlens.agents.server import server_of
from planlens.analyses.stress.journal import Record
from planlens.analyses.stress.sweep import Subject
from planlens.environments.base import Environment, checked_tasks
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed, digest
from planlens.storage.identity import describe_code


def agent_server(agent: Agent) -> Server:
    server = _NoModel() if agent.model is None else server_of(agent.model)
    if agent.mode == "choice" and not server.has_states:
        raise PlanlensError('choosing among commands needs log-probabilities: with an endpoint use mode="free"')
    return server


def live_subjects(agent: Agent, listen: Callable[[], Listen | None], tasks: Any, runs: int, seed: int) -> list[Subject]:
    if runs < 1:
        raise PlanlensError("runs must be at least 1")
    found = checked_tasks(tasks)
    if runs > 1 and not agent.temperature:
        warn("at temperature 0 the runs of a task differ only if its environment is random: give a temperature")
    if agent.mode == "expert" and (lacking := [t for t in found if type(t).solution is Environment.solution]):
        raise PlanlensError(f"{lacking[0]!r} has no solution() for an expert to play: write one, or use a model")
    return [
        Subject(
            f"{task.id}, run {run}" if run else task.id,
            task.id,
            digest(
                task.id, task.instructions, dict(task.meta), task.plan, task.guard_after, task.mode, describe_code(task)
            ),
            {"environment": task.id, "run": run},
            functools.partial(_play, agent, listen, task, derive_seed(seed, task.id, run)),
        )
        for task in found
        for run in range(runs)
    ]


def _play(
    agent: Agent, listen: Callable[[], Listen | None], task: Environment, seed: int, server: Server, arm: Arm
) -> Player[Record]:
    return Play(agent, server, task, arm, seed, listen()).run()


class _NoModel(Server):
    """An expert's."""

    has_states = False

    def answer(self, calls: Sequence[Any]) -> Sequence[Answer]:
        raise PlanlensError("this policy calls a model, and the expert has none: give the agent one")

    def count(self, chat: Chat) -> int:
        raise PlanlensError("a budget in tokens needs a tokenizer: give the agent a model")

    def provenance(self) -> dict[str, Any]:
        return {"model": "the environment's solution"}
