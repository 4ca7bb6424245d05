"""The stress test on logs: what each policy does to the probability of the recorded actions."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from planlens.agents.calls import Chat, ContextFull, Player, Score, Server
from planlens.agents.context import Arm, PolicyContext, apply_policy
from planlens.agents.journal import SCORES, Journal, Record
from planlens.agents.live import Out
from planlens.agents.policies import resolve_policies
from planlens.agents.results import Stress
from planlens.agents.sweep import Subject, Sweep, server_of
from planlens.episodes.episode import Episode
from planlens.episodes.fields import episode_fields
from planlens.episodes.io import read_episodes
from planlens.episodes.plans import PlanChoice, mark_plan, move_plan_to_guard
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed, digest


def stress_offline(
    model: Any,
    episodes: Any,
    *,
    policies: Any = None,
    budgets: Any = 4,
    probe: Any = None,
    pilot: Any = None,
    threshold: float | None = None,
    rate: float = 0.3,
    plan: PlanChoice = None,
    guard_after: int | None = None,
    seed: int = 0,
    out: Out = None,
    batch_size: int = 16,
    overwrite: bool = False,
    progress: bool = True,
) -> Stress:
    """Score each recorded action after the context that each policy leaves. Nothing is played.

    The arguments are those of `stress`, with episodes for `pilot`; `plan` and `guard_after` are those of `replay`.
    `none` always runs, since `delta_logprob` is the change from it.
    """
    subjects, left_out = recorded_subjects(episodes, plan, guard_after, seed)
    pilots = [] if pilot is None else recorded_subjects(pilot, plan, guard_after, seed)[0]
    sweep = Sweep(scoring_server(model), with_none(policies, probe), budgets, probe, pilots, threshold, rate)
    journal = Journal(out, sweep.server, batch_size, progress)
    provenance = sweep.server.provenance() | {"settings": {"test": "offline", "seed": seed}, "left_out": left_out}
    sweep.run(journal, SCORES, subjects, provenance, overwrite)
    return Stress(journal.records(SCORES), provenance).announced(journal.path)


def scoring_server(model: Any) -> Server:
    server = server_of(model)
    if not server.has_states:
        raise PlanlensError("the offline test needs log-probabilities, which an endpoint does not give: load the model")
    return server


def with_none(policies: Any, probe: Any) -> Mapping[str, Any]:
    return {"none": "none"} | resolve_policies(policies, probe is not None)


def recorded_subjects(
    source: Any, plan: PlanChoice, guard_after: int | None, seed: int
) -> tuple[list[Subject], list[str]]:
    """The episodes that can be used, and why the others cannot."""
    episodes = read_episodes(source)
    subjects, left_out = [], [f"episode {name!r}: {why}" for name, why in getattr(episodes, "unreadable", ())]
    for episode in episodes:
        try:
            episode = episode if plan is None else mark_plan(episode, plan)
            episode = episode if guard_after is None else move_plan_to_guard(episode, guard_after)
            if not any(episode.steps):
                raise PlanlensError("it has no step, that is, no assistant turn after a prompt")
        except PlanlensError as error:
            left_out.append(f"episode {episode.id!r}: {error}")
            continue
        fields = episode_fields(episode)
        play = functools.partial(_scored, episode, derive_seed(seed, episode.id))
        labels = {"episode": episode.id, "task_id": fields["task_id"]}
        subjects.append(Subject(episode.id, fields["task"] or episode.id, digest(episode.to_dict()), labels, play))
    if not subjects:
        raise PlanlensError(left_out[0])
    if left_out:
        warn(f"{len(left_out)} episodes were left out, such as {left_out[0]}")
    return subjects, left_out


def _scored(episode: Episode, seed: int, server: Server, arm: Arm) -> Player[Record]:
    frame = Chat((), episode.tools, server.style(episode))
    context, offsets = PolicyContext(server, arm, seed, frame), episode.offsets
    messages = [copy.copy(message) for message in episode.messages]  # a policy tells equal messages apart by identity
    log = []
    for step, index in enumerate(episode.steps):
        if not index:
            continue
        line: Record = {"step": step, "offset": offsets[step] if offsets else None, "context_full": False}
        try:
            chat, done = yield from apply_policy(context, step, messages[:index])
            line |= done
            answer = yield Score(chat=chat, is_step=True, reply=messages[index])
            line |= {"prompt_tokens": answer.prompt_tokens, "new_tokens": answer.new_tokens, "logprob": answer.logprob}
        except ContextFull:
            line["context_full"] = True
        log.append(line)
    return {"meta": {"log": log}}
