"""The tasks, episodes, replays and probe that the parts of paper.py share. Each is made when first asked for."""

import argparse
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import common

import planlens as pl
from papers import prompts

CONDITIONS = ["strip", "filler", "shuffle", "random", "swap"]


@dataclass(frozen=True)
class Sizes:
    """The defaults are the paper's, where it gives them."""

    episodes: int = 80  # recorded in each domain
    pilot: int = 10  # tasks that set the gate's threshold
    test: int = 30  # tasks for steering and the stress test
    runs: int = 5  # episodes of each of those
    max_steps: int = 20
    max_new_tokens: int = 96
    plan_tokens: int = 192
    thinking_tokens: int = 1024
    thinkers: int = 40  # further tasks, which are played with thinking on
    thinking_steps: int = 20  # their step limit
    explained: int = 40  # steps at which readers are compared
    random_heads: int = 39  # sets of random heads to patch
    strengths: tuple[float, ...] = (0.5, 1.0, 2.0)


_BRIEF = {"max_steps": 5, "thinking_steps": 5, "max_new_tokens": 24, "plan_tokens": 24, "thinking_tokens": 24}
QUICK = Sizes(6, pilot=2, test=2, runs=1, thinkers=4, explained=2, random_heads=2, strengths=(0.5,), **_BRIEF)


@dataclass(frozen=True)
class Domain:
    name: str
    tasks: list[pl.Environment]
    guard_after: int


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.notes: list[str] = []
        given = {name: getattr(args, name, None) for name in vars(QUICK)} | {"episodes": args.limit}
        self.sizes = replace(QUICK if args.quick else Sizes(), **{k: v for k, v in given.items() if v is not None})
        self.switches = args.thinking is False and "reasoning" in args.only  # whether it plays with thinking on too
        self.first = self._games()
        if args.thinking:
            self.first = replace(self.first, tasks=[*map(prompts.thinking_first, self.first.tasks)])
        self.domains = [self.first, self._questions()] if "transfer" in args.only else [self.first]
        self.model = common.load(args)
        self.player = common.load(args, dtype=args.play_dtype, compute=None) if args.play_dtype else self.model

    def _games(self) -> Domain:
        needed = self.sizes.episodes + self.sizes.pilot + max(self.sizes.test, self.sizes.thinkers * self.switches)
        if self.args.env == "textcraft":
            goals = pl.textcraft_tasks(needed, depths=self.args.depths, start=self.args.skip)
            return Domain("TextCraft", goals, self.args.guard_after)
        errands = Domain("errands", pl.errand_tasks(needed, start=self.args.skip), guard_after=0)
        if self.args.env == "errand":
            return errands
        if self.args.games or not self.args.quick:
            try:
                games = pl.alfworld_tasks(self.args.games)[self.args.skip :]
            except pl.PlanlensError as error:
                if self.args.games:
                    raise
                self.note(f"{error}.")
            else:
                if len(games) < needed:
                    raise pl.PlanlensError(
                        f"there are {len(games)} ALFWorld games, and this run needs {needed}: lower --limit or --test"
                    )
                games = [*map(prompts.with_example, games)] if self.args.example else games
                return Domain("ALFWorld", games, self.args.guard_after)
        self.note("generated errands stand in for ALFWorld, so the figures are not comparable. Give --games FOLDER.")
        return errands

    def _questions(self) -> Domain:
        if self.args.questions:
            return Domain("HotpotQA", pl.hotpotqa_tasks(self.args.questions), self.args.questions_guard_after)
        self.note("generated tasks stand in for HotpotQA, so those figures are not comparable. Give --questions FILE.")
        return Domain("generated tasks", pl.companion_tasks(self.sizes.episodes), guard_after=1)

    def note(self, text: str) -> None:
        """Say it now, and again on the page."""
        warnings.warn(text, pl.PlanlensWarning, stacklevel=2)
        self.notes.append(text)

    def folder(self, domain: Domain, name: str) -> dict[str, Any]:
        return common.folder(self.args, f"{common.folder_name(domain.name)}/{name}")

    def agent(self, domain: Domain) -> pl.Agent:
        return pl.Agent(
            self.player,
            mode=self.args.mode if domain.name == "ALFWorld" else None,
            guard_after=domain.guard_after,
            temperature=self.args.temperature,
            max_steps=self.sizes.max_steps,
            max_new_tokens=self.sizes.max_new_tokens,
            plan_tokens=self.sizes.plan_tokens,
            thinking=self.args.thinking,
            # With thinking off the budget is idle, and another one must not make the stored episodes another run's.
            thinking_tokens=(Sizes if self.args.thinking is False else self.sizes).thinking_tokens,
            show_choices=self.args.show_choices,
        )

    @property
    def thinker(self) -> pl.Agent:
        limits = {"max_steps": self.sizes.thinking_steps, "thinking_tokens": self.sizes.thinking_tokens}
        return replace(self.agent(self.first), thinking=True, **limits)

    def recorded_tasks(self, domain: Domain) -> list[pl.Environment]:
        return domain.tasks[: self.sizes.episodes]

    @property
    def pilot_tasks(self) -> list[pl.Environment]:
        return self.first.tasks[self.sizes.episodes :][: self.sizes.pilot]

    @property
    def test_tasks(self) -> list[pl.Environment]:
        return self.first.tasks[self.sizes.episodes + self.sizes.pilot :][: self.sizes.test]

    @property
    def thinking_tasks(self) -> list[pl.Environment]:
        """They start where the test's do, so the probe was not fitted on them."""
        tasks = self.first.tasks[self.sizes.episodes + self.sizes.pilot :][: self.sizes.thinkers]
        return [*map(prompts.thinking_first, tasks)]

    def record(self, domain: Domain) -> list[pl.Episode]:
        options = self.folder(domain, "episodes") | {"batch_size": self.args.batch_size}
        return pl.record(self.agent(domain), self.recorded_tasks(domain), **options)

    def replay(
        self, episodes: list[pl.Episode], folder: dict[str, Any], conditions: list[str], model: Any = None, **more: Any
    ) -> pl.Run:
        options = {"layers": self.args.layers, "steps": self.args.steps, "keep_reasoning": has_reasoning(episodes)}
        return pl.replay(model or self.model, episodes, conditions=conditions, **options | more, **folder)

    @cached_property
    def episodes(self) -> list[pl.Episode]:
        return self.record(self.first)

    @cached_property
    def run(self) -> pl.Run:
        return self.replay(self.episodes, self.folder(self.first, "replay"), CONDITIONS)

    @cached_property
    def peak_layer(self) -> int:
        return common.peak_layer(self.run, "strip")

    def fit_probe(self, tasks: list[str] | None = None) -> pl.Probe:
        """The paper's probe, at the signal's peak layer. `tasks` are the task ids to fit on, by default all."""
        states, signal = common.plan_signal(self.run)
        if tasks is not None:
            states = states.select(task_id=tasks)
        return pl.fit_probe(states, signal, layers=[self.peak_layer], folds=3)

    @cached_property
    def probe(self) -> pl.Probe:
        return self.fit_probe()

    @cached_property
    def task_halves(self) -> tuple[list[str], list[str]]:
        """The task ids to choose on, and those to test on."""
        tasks = sorted(self.run.episodes["task_id"].unique())
        return tasks[::2], tasks[1::2]

    def episodes_of(self, tasks: list[str]) -> list[pl.Episode]:
        replayed = self.run.episodes
        names = set(replayed.loc[replayed["task_id"].isin(tasks), "episode"])
        return [episode for episode in self.episodes if episode.id in names]

    @cached_property
    def readers(self) -> dict[str, Any]:
        """The models that read the agent's episodes as logs, by a short name. The first is the agent's own."""
        others = {Path(name).name: pl.load_model(name, lazy=True) for name in self.args.readers}
        return {"own": self.player} | others

    @cached_property
    def stress(self) -> Any:
        gate = {"probe": self.probe, "pilot": self.pilot_tasks} if "probe_gated" in self.args.policies else {}
        options = {"policies": self.args.policies, "budgets": self.args.budgets, "runs": self.sizes.runs}
        options |= {"batch_size": self.args.batch_size} | gate | self.folder(self.first, "stress")
        return pl.stress(self.agent(self.first), self.test_tasks, **options)

    @cached_property
    def head_options(self) -> dict[str, Any]:
        """What attributing heads and patching them have in common. The direction sees only the first half."""
        options = {"layer": self.peak_layer, "condition": "strip", "max_offset": 5}
        options["keep_reasoning"] = has_reasoning(self.episodes)
        return options | {"direction": self.fit_probe(self.task_halves[0])}

    @cached_property
    def heads(self) -> Any:
        episodes = self.episodes_of(self.task_halves[0])
        return pl.attribute_heads(self.model, episodes, **self.head_options, **self.folder(self.first, "heads"))


def has_reasoning(episodes: list[pl.Episode]) -> bool:
    turns = [message for episode in episodes for message in episode.messages if message.role == "assistant"]
    return any(turn.reasoning or "</think>" in turn.content for turn in turns)
