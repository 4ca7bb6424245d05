"""What an audit gives: its tables, and the policy that follows from them."""

import bisect
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.isotonic import IsotonicRegression

from planlens.agents.lifetimes import LifetimePolicy
from planlens.analyses.audit.page import fill_audit_report
from planlens.episodes.io import Source
from planlens.errors import PlanlensError
from planlens.files import PathLike
from planlens.models.base import Model
from planlens.primitives.step_prompts import step_prompts
from planlens.prompts.step import StepPrompt
from planlens.report.page import Report
from planlens.report.result import Result
from planlens.storage.folder import Folder, Kind, figures

POLICY = "policy.json"
NEEDED = 0.1  # nats: the recorded action becomes a tenth less likely


class Audit(Result):
    """What `audit` gives. `parts` has a row for each part, and `steps` one for each part at each step that sees it.

    In `steps`, `age` is 1 at the first such step. `state_attention` and `action_attention` are the estimate.
    Where the part was `checked`, `distance` and `delta_logprob` are for dropping it, and `control_*` for neutral text
    in its place. `need` is the smaller of the two losses, in nats; elsewhere it is read off the checked rows'
    attention.
    """

    _kind = Kind("audit", "Context audit", ("parts.csv", "steps.csv", "kinds.csv", *figures("by_age", "episode-?")))

    def __init__(
        self,
        parts: pd.DataFrame,
        steps: pd.DataFrame,
        notes: list[str],
        provenance: dict[str, Any],
        prompts: Sequence[StepPrompt],
        model: Model,
    ) -> None:
        need = -steps[["delta_logprob", "control_delta_logprob"]].max(axis=1)
        known = need.notna() & steps["action_attention"].notna()
        if known.any() and (unknown := steps["distance"].isna()).any():
            curve = IsotonicRegression(out_of_bounds="clip").fit(steps["action_attention"][known], need[known])
            need[unknown] = curve.predict(steps["action_attention"][unknown])
        self.parts = parts
        self.steps = steps.assign(checked=steps["distance"].notna(), need=need)
        self.notes = notes
        self.provenance = provenance
        self._prompts = prompts
        self._model = model

    def __repr__(self) -> str:
        table = self.kinds.to_string(index=False, float_format="{:.3g}".format)
        return f"Audit({self.parts['episode'].nunique()} episodes)\n{table}"

    @functools.cached_property
    def by_age(self) -> pd.DataFrame:
        """For each kind and age: the mean `need`, `fitted` never to rise with age, the mean tokens, and the `count`."""
        means = {"need": ("need", "mean"), "attention": ("action_attention", "mean"), "tokens": ("tokens", "mean")}
        table = (
            self.steps.groupby(["kind", "age"], as_index=False)
            .agg(**means, count=("tokens", "size"))
            .assign(fitted=np.nan)
        )
        for _, rows in table.dropna(subset="need").groupby("kind"):
            table.loc[rows.index, "fitted"] = IsotonicRegression(increasing=False).fit_transform(
                rows["age"], rows["need"], sample_weight=rows["count"]
            )
        return table

    @functools.cached_property
    def kinds(self) -> pd.DataFrame:
        """For each kind of part: its tokens in a mean prompt, its need, and until what age that is over 0.1 nats."""
        prompts, lines = self.steps.groupby(["episode", "step"]).ngroups, []
        for kind, rows in self.steps.groupby("kind", sort=False):
            curve = self.by_age[self.by_age["kind"] == kind]
            needed = max(curve["age"][curve["fitted"] > NEEDED], default=0)
            line = {
                "kind": kind,
                "parts": (self.parts["kind"] == kind).sum(),
                "tokens_in_a_prompt": rows["tokens"].sum() / prompts,
                "attention": rows["action_attention"].sum() / prompts,
                "need": rows["need"].mean(),
                "checked": rows["checked"].mean(),
                "steps_needed": needed if curve["fitted"].notna().any() else np.nan,
                "oldest": rows["age"].max(),
            }
            lines.append(line)
        return pd.DataFrame(lines)

    def policy(self, tokens: float, episodes: Source | None = None) -> LifetimePolicy:
        """The lifetimes that keep most need in prompts of at most `tokens` on average.

        Tokens are counted on `episodes`, by default those audited.
        Parts that are each safe to drop may not be safe together: measure the policy with `stress`, on other episodes.
        """
        if self.by_age["fitted"].isna().all():
            raise PlanlensError("a policy needs some exact checks: audit again with check above 0")
        counted = self._prompts
        if episodes is not None:
            counted = list(
                step_prompts(self._model, episodes, keep_reasoning=self.provenance["keep_reasoning"], through=None)
            )
        order = self.by_age.assign(worth=self.by_age["fitted"].fillna(0) / self.by_age["tokens"])
        order["worth"] = order.groupby("kind")["worth"].cummin()
        oldest = order.groupby("kind")["age"].max().to_dict()
        lifetimes, closed = dict.fromkeys(self.kinds["kind"], 0), set[str]()

        def made(steps: dict[str, int]) -> LifetimePolicy:
            return LifetimePolicy(
                {kind: None if n >= oldest[kind] else int(n) for kind, n in steps.items()},
                tuple(self.provenance["tags"]),
            )

        if (least := _mean_tokens(made(lifetimes), counted)) > tokens:
            raise PlanlensError(
                f"even with all dropped that can be, a prompt has {least:.0f} tokens on average: allow more"
            )
        # Ages of equal worth are taken together if they fit, and else as many of them as do.
        order = order.sort_values(["worth", "age"], ascending=[False, True])
        for (_, kind), rows in order.groupby(["worth", "kind"], sort=False):
            if kind not in closed:
                ages = rows["age"].tolist()
                fitting = _longest(
                    ages, lambda age, kind=kind: _mean_tokens(made(lifetimes | {kind: age}), counted) <= tokens
                )
                lifetimes[kind] = fitting or lifetimes[kind]
                if fitting != ages[-1]:
                    closed.add(kind)
        return made(lifetimes)

    def save(self, out: PathLike, *, policy: LifetimePolicy | None = None, overwrite: bool = False) -> None:
        """Write the tables and `report.html` to a folder, and `policy.json` if a policy is given."""
        folder = Folder(out, self._kind, overwrite).check(*[POLICY] if policy else [])
        super().save(out, overwrite=overwrite)
        if policy:
            report = self.report()
            report.heading("The derived policy")
            report.text(f"{policy!r}. Try it with: planlens stress LOGS --policies naive,masking,{Path(out, POLICY)}")
            with folder:
                folder.write(report._files() | {POLICY: policy._packed()})

    def _fill(self, report: Report) -> None:
        fill_audit_report(report, self)


def _mean_tokens(policy: LifetimePolicy, prompts: Sequence[StepPrompt]) -> float:
    """The mean length of the prompts that the policy leaves."""
    left = [p.with_context(*policy.apply(p.messages, p.episode.tools if p.episode else ())) for p in prompts]
    return float(np.mean([len(prompt.ids) for prompt in left]))


def _longest(ages: list[int], fits: Callable[..., bool]) -> int | None:
    if fits(ages[-1]):
        return ages[-1]
    count = bisect.bisect_left(ages, True, hi=len(ages) - 1, key=lambda age: not fits(age))
    return ages[count - 1] if count else None
