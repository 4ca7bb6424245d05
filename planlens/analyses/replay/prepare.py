"""From episodes to token trees. All that can be wrong with the input shows here, before any long work."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from planlens.conditions import ORIGINAL, Condition
from planlens.conditions.context import Context, Pool
from planlens.episodes.episode import REVISION, Episode
from planlens.episodes.fields import episode_fields
from planlens.episodes.plans import PlanChoice, describe_plan, mark_plan, move_plan_to_guard
from planlens.errors import PlanlensError
from planlens.hashing import derive_seed, digest
from planlens.models.base import Model
from planlens.progress import episode_bar
from planlens.prompts import steps
from planlens.prompts.template import Style
from planlens.prompts.tree import Prompt, Tree


@dataclass(frozen=True)
class Recipe:
    """How each episode is turned into prompts."""

    conditions: Mapping[str, Condition]
    plan: PlanChoice
    guard_after: int | None
    read: str
    behaviour: bool
    keep_reasoning: bool
    fit_window: bool
    seed: int


@dataclass
class Prepared:
    """One episode, ready to run. Each of `rows` is a step under a condition, and names a prompt of `tree`."""

    id: str
    index: int  # its place in the input
    tree: Tree
    rows: list[dict[str, Any]]
    fields: dict[str, Any]
    notes: list[str]
    variants: dict[str, Episode]  # by condition
    style: Style
    noise_row: dict[str, Any] | None = None  # the row that is computed a second time

    @property
    def key(self) -> str:
        """Changes with any token, so it covers the episode, the template, the seed and the donors."""
        return digest(self.id, self.tree.digest(), self.rows, self.noise_row)

    def noise_tree(self) -> Tree | None:
        if self.noise_row is None:
            return None
        prompt = list(self.tree.prompts())[self.noise_row["prompt"]]
        return Tree([Prompt(prompt.ids[: prompt.read.max() + 1], prompt.read)], isolated=True)


@dataclass
class Work:
    prepared: list[Prepared] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)  # episode, reason, index
    selection: str = ""  # a digest of the input, the same in every shard


def prepare(
    model: Model,
    episodes: list[Episode],
    recipe: Recipe,
    limit: int | None,
    shard: tuple[int, int],
    noise_rows: int,
    progress: bool,
) -> Work:
    unreadable = getattr(episodes, "unreadable", ())
    work = Work(
        selection=digest(
            limit,
            repr(recipe.plan),
            recipe.fit_window,
            noise_rows,
            *(digest(episode.to_dict()) for episode in episodes),
        )
    )
    work.skipped = [{"episode": name, "reason": reason, "index": -1} for name, reason in unreadable]
    faults: dict[int, str] = {}
    episodes, planned = list(episodes), []
    for index in range(len(episodes)):
        try:
            episodes[index] = mark_plan(episodes[index], recipe.plan)
            planned.append(index)  # too short for the guard or not, it can give its plan to another
            if recipe.guard_after is not None:
                episodes[index] = move_plan_to_guard(episodes[index], recipe.guard_after)
        except PlanlensError as error:
            faults[index] = str(error)
    pool = Pool([episodes[index] for index in planned], model.template)

    for index, episode in enumerate(episode_bar(episodes[:limit], "checking", progress)):
        ours = index % shard[1] == shard[0]
        if not (ours or noise_rows):  # the first usable episodes give the noise floor, in any shard
            continue
        try:
            if index in faults:
                raise PlanlensError(faults[index])
            prepared = _prepare_one(model, episode, index, recipe, pool)
        except PlanlensError as error:
            if ours:
                work.skipped.append({"episode": episode.id, "reason": str(error), "index": index})
            continue
        if noise_rows:
            after = [row for row in prepared.rows if row["condition"] == ORIGINAL and row["offset"] >= 1]
            prepared.noise_row = random.Random(derive_seed(recipe.seed, episode.id, "noise")).choice(after)
            noise_rows -= 1
        if ours:
            work.prepared.append(prepared)
    return work


def _prepare_one(model: Model, episode: Episode, index: int, recipe: Recipe, pool: Pool) -> Prepared:
    offsets = episode.offsets or []
    if not offsets or offsets[-1] < 1:
        raise PlanlensError("its plan has no step after it, so there is nothing to measure: name an earlier plan")
    template = model.template
    style = template.style(episode, recipe.keep_reasoning)
    texts = {ORIGINAL: steps.render_steps(template, episode, style)}
    dropped = steps.dropped_text(episode, texts[ORIGINAL])
    notes = [steps.dropped_note(kind) for kind in sorted(dropped)]
    if dropped and not steps.shows_plan(episode, texts[ORIGINAL]):
        raise PlanlensError(
            f"its plan never reaches the model, so a condition changes no token that counts: {notes[-1]}"
        )
    if style.tools_as_text:
        notes.append("the chat template cannot show these tools or their calls, so they are given as text")
    notes += [f"some parts cannot be replayed and are missing from the prompts: {kind}" for kind in episode.omitted]
    revised = [
        offset
        for offset, at in zip(offsets, episode.steps, strict=True)
        if at > min(episode.pieces(REVISION), default=at)
    ]
    if revised:
        notes.append("the plan is revised later, and every condition keeps the revisions: see revised_from_offset")
    # Every condition is followed by the recorded reply, so that the same tokens are read and scored.
    replied = recipe.behaviour or recipe.read.startswith("reply")
    replies = steps.step_replies(template, episode, texts[ORIGINAL]) if replied else ()

    def prompts_of(variant: Episode, texts: list[str]) -> list[Prompt | None]:
        return steps.step_prompts(template, variant, style, texts, recipe.read, replies, recipe.behaviour)

    fields = episode_fields(episode) | {
        "steps": len(offsets),
        "plan": episode.plan,
        "plan_source": describe_plan(episode),
        "plan_tokens": pool.plan_tokens(episode),
    }
    fields |= {"revised_from_offset": revised[0]} if revised else {}
    prompts, news = {ORIGINAL: prompts_of(episode, texts[ORIGINAL])}, {ORIGINAL: steps.new_text(episode)}
    _steps_that_fit(model, prompts.values(), offsets, recipe.fit_window)  # fail before the conditions are made
    variants = {ORIGINAL: episode}
    for name in recipe.conditions:
        try:
            variant, record = _apply(name, episode, recipe, pool, style)
            own = steps.render_steps(template, variant, style)
            if steps.drops_unevenly(episode, texts[ORIGINAL], variant, own):
                raise PlanlensError(
                    "the chat template drops reasoning from one run and shows it in the other: keep it in both "
                    "with keep_reasoning=True or --keep-reasoning"
                )
            prompts[name] = prompts_of(variant, own)
        except PlanlensError as error:
            notes.append(f"{name} was skipped: {error}")
            continue
        if dropped:  # a template leaves the white space around what it drops, and that is no difference
            for step, text in enumerate(own):
                twin = next((n for n in texts if "".join(texts[n][step].split()) == "".join(text.split())), name)
                prompts[name][step] = prompts[twin][step]
        texts[name], news[name], variants[name] = own, steps.new_text(variant), variant
        fields |= {f"{name}_{key}": value for key, value in record.items()}

    fitting = _steps_that_fit(model, prompts.values(), offsets, recipe.fit_window)
    if fitting < len(offsets):
        fields["steps_beyond_window"] = len(offsets) - fitting
        notes.append(f"the steps beyond the model's window of {model.window} tokens were left out")
    appended = [len(reply.ids) if recipe.read.startswith("reply") else reply.action_end for reply in replies]
    distinct, pairs, rows = _pair_up(prompts, news, offsets[:fitting], appended, notes)
    for prompt in distinct:
        model.check_ids(prompt.ids)
    return Prepared(episode.id, index, Tree(distinct, pairs), rows, fields, notes, variants, style)


def _pair_up(
    prompts: dict[str, list[Prompt | None]],
    news: dict[str, list[str]],
    offsets: list[int],
    appended: list[int],
    notes: list[str],
) -> tuple[list[Prompt], list[tuple[int, int]], list[dict[str, Any]]]:
    """The distinct prompts, the pairs of them to score, and a row for each step and condition.

    `appended` is the number of each step's tokens that are its reply. What is not measured goes into `notes`.
    """
    distinct: list[Prompt] = []
    rows: list[dict[str, Any]] = []
    pairs: dict[tuple[int, int], int] = {}
    unchanged: set[str] = set()
    for step, offset in enumerate(offsets):
        first = len(distinct)  # the original's prompt
        for name, by_step in prompts.items():
            prompt = by_step[step]
            if prompt is None or prompts[ORIGINAL][step] is None:
                continue
            number = next((i for i in range(first, len(distinct)) if distinct[i].same_as(prompt)), len(distinct))
            if number == len(distinct):
                distinct.append(prompt)
            if name != ORIGINAL and number == first and offset >= 1:
                unchanged.add(name)
                continue
            rows.append({
                "condition": name,
                "step": step,
                "offset": offset,
                "tokens": len(prompt.ids) - (appended[step] if appended else 0),
                "text": news[name][step],
                "prompt": number,
                "pair": pairs.setdefault((first, number), len(pairs)) if prompt.scored and number != first else None,
            })  # fmt: skip
    measured = {row["condition"] for row in rows if row["offset"] >= 1} - {ORIGINAL}
    for name in list(prompts)[1:]:
        if name in unchanged:
            where = "at some steps after the plan" if name in measured else "after the plan"
            notes.append(f"{name} changes no token of the prompt {where}, so no distance is given there")
        elif name not in measured:
            notes.append(f"{name} leaves nothing to read after the plan: check the span's tag")
    if not measured:
        raise PlanlensError("; ".join(notes))
    return distinct, list(pairs), [row for row in rows if row["condition"] in {ORIGINAL, *measured}]


def _apply(name: str, episode: Episode, recipe: Recipe, pool: Pool, style: Style) -> tuple[Episode, dict[str, Any]]:
    context = Context(random.Random(derive_seed(recipe.seed, episode.id, name)), pool, style)
    try:
        variant = recipe.conditions[name](episode, context)
    except Exception as error:
        error.add_note(f"in the condition {name!r}, on episode {episode.id!r}")
        raise
    if not isinstance(variant, Episode):
        raise PlanlensError(f"it returned a {type(variant).__name__}: return an Episode")
    if len(variant.steps) != len(episode.steps):
        raise PlanlensError("it adds or removes a step, so steps cannot be paired: keep every step's turn")
    return variant, context.record


def _steps_that_fit(model: Model, prompts: Iterable[list[Prompt | None]], offsets: list[int], cut: bool) -> int:
    """How many of the first steps fit the window under every condition."""
    lengths = [max(len(p.ids) if p else 0 for p in step) for step in zip(*prompts, strict=True)]
    beyond = next((step for step, n in enumerate(lengths) if model.window and n > model.window), None)
    if beyond is None:
        return len(lengths)
    some_fit = beyond > 0 and offsets[beyond - 1] >= 1
    if cut and some_fit:
        return beyond
    cure = "keep the steps that fit with --fit-window or fit_window=True" if some_fit else "use a longer window"
    raise PlanlensError(
        f"step {beyond} needs {lengths[beyond]} tokens and the model's window is {model.window}: {cure}"
    )
