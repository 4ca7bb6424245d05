"""Transcripts as the subjects of a sweep: each recorded action is scored after what a policy leaves."""

import copy
import functools
from typing import Any

from planlens.agents.calls import Chat, ContextFull, Player, Score, Server
from planlens.agents.context import Arm, PolicyContext, apply_policy
from planlens.analyses.stress.journal import Record
from planlens.analyses.stress.sweep import Subject
from planlens.episodes.episode import Episode
from planlens.episodes.fields import episode_fields
from planlens.episodes.io import read_episodes
from planlens.episodes.plans import PlanChoice, place_plan
from planlens.errors import PlanlensError, warn
from planlens.hashing import derive_seed, digest


def recorded_subjects(
    source: Any, plan: PlanChoice, guard_after: int | None, seed: int
) -> tuple[list[Subject], list[str]]:
    """The episodes that can be used, and why the others cannot."""
    episodes = read_episodes(source)
    subjects, left_out = [], [f"episode {name!r}: {why}" for name, why in getattr(episodes, "unreadable", ())]
    for episode in episodes:
        try:
            episode = place_plan(episode, plan, guard_after)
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
            line |= {
                "prompt_tokens": answer.prompt_tokens,
                "new_tokens": answer.new_tokens,
                "logprob": answer.logprob,
                "edited": answer.edited,
            }
        except ContextFull:
            line["context_full"] = True
        log.append(line)
    return {"meta": {"log": log}}
