"""The tables of a stress test."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from planlens import stats
from planlens.agents.outcomes import ERRORS, OUTCOMES, counted_success, error_notes
from planlens.episodes.episode import STYLE, Episode
from planlens.episodes.origin import generators_of
from planlens.errors import PlanlensError
from planlens.files import to_json
from planlens.logs.io import read_episodes
from planlens.policies.prices import Prices
from planlens.policies.rules import SYSTEM_PROMPT, TASK
from planlens.report.numbers import number
from planlens.report.result import Result
from planlens.storage.folder import FolderKind, figures
from planlens.storage.manifest import Entry
from planlens.storage.work import Work

Record = dict[str, Any]
PILOT = "pilot.jsonl"
_OUTPUTS: tuple[str, ...] = ("outcomes.csv", "steps.csv", "policies.csv", "comparisons.csv", "rules.csv", "gate.csv")
_OUTPUTS += figures("stress", "steps")
JOURNALS = {"live": "episodes.jsonl", "offline": "scores.jsonl"}
KINDS = {
    "live": FolderKind("stress", "Context stress test", (*_OUTPUTS, JOURNALS["live"], PILOT), method=2),
    "offline": FolderKind("stress", "Context stress test, offline", (*_OUTPUTS, JOURNALS["offline"], PILOT), method=2),
}
UNLIMITED = "unlimited"  # the budget of the policy `none`
CACHED_PRICE = 0.1
ARM = ["policy", "budget"]
_RATE_TOLERANCE = 0.15  # how far a gate's firing rate may lie from the pilot's, without a warning
_ON_THE_PLAN = ("plan_protected", "plan_evicted", "probe_gated", "timer")
_FLAGS = ("has_plan", "plan_outside_budget", "plan_shown", "reinjected", "asked_to_edit", "edited")


class Stress(Result):
    """What `stress` gives. Its outcome, `value`, is `success`, or offline `delta_logprob`, the change from `none`.

    Offline, the column `scored` of `summary` says which text that is the log-probability of.
    """

    def __init__(self, work: Work) -> None:
        provenance = work.provenance
        self.work = work
        self._records = [stored.header["record"] for entry, stored in work.results() if entry.index >= 0]
        self._metas = [record["meta"] for record in self._records]
        self.provenance = provenance | generators_of(self._metas)
        self.folder_kind = KINDS[provenance["settings"]["test"]]
        self.is_live = provenance["settings"]["test"] == "live"
        self.value = "success" if self.is_live else "delta_logprob"
        # The unit of every test, and what is paired within it.
        self.task_column, self._repeat_column = ("environment", "run") if self.is_live else ("task_id", "episode")
        self._keys = [self.task_column, self._repeat_column, *ARM]  # of an episode
        self.prices = Prices(**provenance.get("prices", {"cached": provenance.get("cached_price", CACHED_PRICE)}))
        self._seed = provenance["settings"]["seed"]

    def __repr__(self) -> str:
        shown = self.summary[
            [*ARM, "tasks", self.value, "low", "high", "tokens", "uncached_tokens", "cost", "rules_kept"]
        ]
        table = shown.to_string(index=False, float_format=number)
        notes = [*self._cut_notes, *stats.withheld_notes(self.summary["withheld"])]
        return "\n".join([f"Stress({self.provenance['model']})", table, *notes])

    @functools.cached_property
    def episodes(self) -> list[Episode]:
        """The live episodes, each with its whole history, whatever its policy showed the agent."""
        return read_episodes(self._records) if self.is_live else []

    @functools.cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each step of each episode."""
        lines = [line | {key: meta[key] for key in self._keys} for meta in self._metas for line in meta["log"]]
        usual = [*self._keys, "step", *(["action", "readable", "valid"] if self.is_live else ["offset", "logprob"])]
        usual += [*_FLAGS, "prompt_tokens", "uncached_tokens", "new_tokens", "extra_tokens", "extra_cached_tokens"]
        table = pd.DataFrame(lines, columns=list(dict.fromkeys([*usual, *(key for line in lines for key in line)])))
        numbers = ("logprob", "prompt_tokens", "uncached_tokens", "new_tokens", "idle_seconds")
        table = table.astype({name: float for name in numbers if name in table})
        table["rules_kept"] = [np.mean([*line["rules"].values()]) if line.get("rules") else np.nan for line in lines]
        if "broken" in table:
            table["rules_broken"] = table["broken"].map(len, na_action="ignore")
        table = table.drop(columns=["context", "rules", "broken"], errors="ignore")
        table[list(_FLAGS)] = table[list(_FLAGS)].eq(True)
        if not self.is_live:  # only the steps that every arm could score are compared
            by_step = [table["episode"], table["step"]]
            full = table["logprob"].where(table["policy"] == "none").groupby(by_step).transform("first")
            unscored = table["logprob"].isna().groupby(by_step).transform("any")
            table["delta_logprob"] = (table["logprob"] - full).mask(unscored)
            table["tokens_cut"] = table.get("tokens_cut", 0)
            baseline_cut = table["tokens_cut"].where(table["policy"] == "none").groupby(by_step).transform("first")
            table["against_whole"] = baseline_cut.eq(0)
        return table

    @functools.cached_property
    def outcomes(self) -> pd.DataFrame:
        """A row for each episode. `success` is NaN, in every arm, where an error left a task out."""
        keys = self._keys
        table = pd.DataFrame(self._metas).drop(columns=["log", "key", "known", STYLE], errors="ignore")
        steps = self.steps if self.is_live else self.steps.dropna(subset="delta_logprob")
        used = steps[["prompt_tokens", "new_tokens", "extra_tokens"]].astype(float).sum(axis=1, skipna=False)
        cached = steps["prompt_tokens"] - steps["uncached_tokens"]
        prompts = steps["prompt_tokens"]
        billed = self.prices.cost(prompts, steps["uncached_tokens"], steps.get("idle_seconds", np.nan))
        aside = steps["extra_cached_tokens"].astype(float).fillna(0)
        billed += self.prices.cost(aside, 0) - aside
        groups = steps.assign(tokens=used, uncached_tokens=used - cached - aside, cost=billed - prompts).groupby(keys)
        sums = {"steps": groups.size(), "reinjections": groups["reinjected"].sum()}
        for name in ("tokens", "uncached_tokens", "cost"):  # NaN if any step's is unknown
            sums[name] = groups[name].agg(lambda values: values.to_numpy().sum())
        table = table.drop(columns=list(sums), errors="ignore").join(pd.DataFrame(sums), on=keys)
        table.loc[table["steps"].isna(), list(sums)] = 0
        if self.is_live:
            guard = table.pop("guard_tokens").astype(float)
            held = table.pop("guard_cached_tokens").astype(float).fillna(0) if "guard_cached_tokens" in table else 0
            table["tokens"] += guard
            table["uncached_tokens"] += guard - held
            table["cost"] += self.prices.cost(held, 0) - held
            table["success"] = counted_success(table)
        else:
            table = table.join(groups["delta_logprob"].mean(), on=keys)
        table["cost"] += table["tokens"]  # so far it was what the cache adds or saves
        table = table.join(groups["rules_kept"].mean(), on=keys)
        if "rules_broken" in steps:
            table = table.join(groups["rules_broken"].sum().gt(0).astype(float).rename("broke_a_rule"), on=keys)
        first = [*keys, self.value, *sums]
        return table[first + [name for name in table if name not in first]].astype({"steps": int, "reinjections": int})

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """For each policy and budget: the mean over tasks with its 95% interval, costs, and how episodes ended."""
        lines = []
        for policy, budget in self.provenance["arms"]:
            played, steps = (_arm(table, policy, budget) for table in (self.outcomes, self.steps))
            usable = played.dropna(subset=self.value)
            means = usable.groupby(self.task_column)[self.value].mean().to_numpy(float)
            line = {"policy": policy, "budget": budget, "tasks": len(means), "episodes": len(played)}
            estimate = self.estimate(means, policy)
            line |= zip((self.value, "low", "high"), estimate, strict=True)
            if "correct" in steps:
                line["step_accuracy"] = right_steps(steps).mean()
            line["tokens"] = usable["tokens"].mean()
            line |= usable[["uncached_tokens", "cost"]].mean(skipna=False).to_dict()
            line |= usable.filter(["rules_kept", "broke_a_rule", "reinjections"]).mean().to_dict()
            if self.is_live:
                line |= {name: int((played["outcome"] == name).sum()) for name in OUTCOMES[1:]}
                line["unreadable_steps"] = steps["readable"].eq(False).sum()
                line["invalid_steps"] = steps["valid"].eq(False).sum()
                line |= steps.filter(["calls", "malformed_calls"]).sum().astype(int).to_dict()
            else:
                line |= {"steps": usable["steps"].sum(), "context_full": steps["context_full"].sum()}
                line["cut_to_fit"] = steps["tokens_cut"].gt(0).mean()
                line["scored"] = self.provenance["scored"]
            lines.append(line | {"withheld": estimate.withheld})
        table = pd.DataFrame(lines)
        return table.assign(withheld=table.pop("withheld"))  # last, though an earlier line may lack a column

    @functools.cached_property
    def rules(self) -> pd.DataFrame:
        """For each policy and rule: the share of `steps` at which it was `kept` in the prompt.

        Where the environment or your function names broken rules, `broken` is the share of episodes that broke it.
        """
        metas = [meta for meta in self._metas if meta.get("outcome") not in ERRORS]
        ever_broken = {rule for meta in metas for line in meta["log"] for rule in line.get("broken", ())}
        lines = []
        for policy, budget in self.provenance["arms"]:
            logs = [meta["log"] for meta in metas if (meta["policy"], meta["budget"]) == (policy, budget)]
            for rule in dict.fromkeys(name for log in logs for name in _rules_in(log)):
                own = [log for log in logs if rule in _rules_in(log)]
                kept = [line["rules"][rule] for log in own for line in log if rule in line.get("rules", ())]
                among = own if kept else logs
                broken = [any(rule in line.get("broken", ()) for line in log) for log in among]
                is_judged = rule in ever_broken or any("broken" in line for log in among for line in log)
                is_judged &= rule not in (SYSTEM_PROMPT, TASK)
                shares = [np.mean(kept) if kept else np.nan, np.mean(broken) if is_judged else np.nan]
                lines.append((policy, budget, rule, len(kept), *shares))
        return pd.DataFrame(lines, columns=[*ARM, "rule", "steps", "kept", "broken"])

    def compare(self, against: str = "naive") -> pd.DataFrame:
        """Each policy minus `against` at the same budget, paired by task.

        `p` is from a two-sided sign-flip test on task means, and `p_holm` is corrected for all the rows.
        `p_mcnemar` is given where each task has one run.
        """
        arms = self.provenance["arms"]
        lines = []
        if against not in (names := list(dict.fromkeys(policy for policy, _ in arms))):
            raise PlanlensError(f"the policy {against!r} was not run: choose among {', '.join(names)}")
        for _, base in [arm for arm in arms if arm[0] == against]:
            for policy, budget in arms:
                if policy != against and (budget == base or UNLIMITED in (budget, base)):
                    labels = {"policy": policy, "against": against, "budget": base if budget == UNLIMITED else budget}
                    lines.append(labels | self._test(self._values(policy, budget) - self._values(against, base)))
        columns = ["policy", "against", "budget", "tasks", "difference", "low", "high", "p", "p_holm", "p_mcnemar"]
        table = pd.DataFrame(lines, columns=[*columns, "withheld"])
        table["p_holm"] = stats.holm(table["p"].to_numpy(float))
        return table if self.is_live else table.drop(columns="p_mcnemar")

    @functools.cached_property
    def gate(self) -> pd.DataFrame:
        """For each gated arm, how often the gate fired, and how well that tells an evicted plan from one in view."""
        read = self.steps.dropna(subset="gate_value") if "gate_value" in self.steps else self.steps[:0]
        lines = []
        for (policy, budget), rows in read.groupby(ARM, sort=False):
            fired, evicted = rows["gate_fired"].astype(bool), rows["plan_outside_budget"]
            threshold = _arm(self.outcomes, policy, budget)["threshold"].max()
            line = {"policy": policy, "budget": budget, "threshold": threshold}
            line |= {"steps": len(rows), "evicted_steps": int(evicted.sum()), "firing_rate": fired.mean()}
            line |= {"rate_when_evicted": fired[evicted].mean(), "rate_when_in_view": fired[~evicted].mean()}
            line["accuracy"] = (fired == evicted).mean()
            line["auroc"] = roc_auc_score(evicted, -rows["gate_value"]) if evicted.nunique() == 2 else np.nan
            if "correct" in rows:
                right = right_steps(rows)
                line["right_when_fired"] = right[evicted & fired].mean()
                line["right_when_quiet"] = right[evicted & ~fired].mean()
            lines.append(line)
        return pd.DataFrame(lines)

    @property
    def faults(self) -> list[str]:
        """What went wrong that is neither the agent's success nor its failure."""
        if not self.is_live:
            count = self.steps[self.steps["delta_logprob"].isna()].groupby(["episode", "step"]).ngroups
            fault = f"{count} steps are left out of every arm: they have no action, or are too long for the window"
            return [fault] if count else []
        found = error_notes(self.outcomes)
        if len(full := self.outcomes[self.outcomes["outcome"] == "context_full"]):
            first = full["error"].iloc[0]
            found.append(f"{len(full)} episodes ended in context_full and count as not solved. The first: {first}")
        if unreadable := int((self.outcomes["outcome"] == "unreadable").sum()):
            found.append(f"{unreadable} episodes ended in replies with no readable action, and count as not solved")
        return found

    @property
    def idle_edits(self) -> list[str]:
        """The policies that asked for edits which then changed nothing."""
        ever = self.steps.groupby("policy")[["asked_to_edit", "edited"]].any()
        return list(ever.index[ever["asked_to_edit"] & ~ever["edited"]])

    @property
    def _cut_notes(self) -> list[str]:
        if self.is_live:
            cut = int(self.steps.get("thought_cut", pd.Series()).eq(True).sum())
            return [f"{cut} thoughts spent their thinking_tokens, and were closed for the model"] * bool(cut)
        whole = self.steps.query("policy == 'none'").dropna(subset="delta_logprob")["against_whole"]
        note = (
            f"at {(~whole).sum()} of {len(whole)} steps even none was cut to fit the model's window, so the changes "
            "there are from that cut context and not from the whole one: see against_whole in the table of steps"
        )
        return [] if whole.all() else [note]

    @property
    def _gate_notes(self) -> list[str]:
        """The gates that always or never fire, or that fire at another rate than their pilot was to set."""
        notes = []
        asked = self.provenance.get("pilot_rate")
        for line in self.gate.itertuples():
            fired = f"the gate of {line.policy} fired on {line.firing_rate:.0%} of steps at {line.budget}"
            if not 0.05 <= line.firing_rate <= 0.95:
                notes.append(f"{fired}, so it hardly chooses")
            elif asked is not None and abs(line.firing_rate - asked) > _RATE_TOLERANCE:
                notes.append(
                    f"{fired}, where {asked:.0%} was asked for: give more pilot tasks, as long as those of the test"
                )
        return notes

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        """What to know before trusting the tables."""
        notes = [*self.work.notes, *self.provenance.get("notes", ()), *self.faults]
        notes += [f"the edits of {name!r} never touched a token: check where they act" for name in self.idle_edits]
        notes += [*self._cut_notes, *self._gate_notes]
        for budget, rows in self.steps[self.steps["budget"] != UNLIMITED].groupby("budget", sort=False):
            if rows["policy"].isin(_ON_THE_PLAN).any() and not rows["plan_outside_budget"].any():
                why = "stayed within the budget" if rows["has_plan"].any() else "was never written"
                notes.append(f"at {budget} the plan {why}, so the policies that act on it had nothing to do")
        if absent := {*self.provenance["settings"].get("rules", ())} - {*self.rules["rule"][self.rules["steps"] > 0]}:
            notes.append(
                f"no message holds the text of the rule {min(absent)!r}: give it as the agent's prompt words it"
            )
        if "left_nothing" in self.steps:
            emptied = self.steps["policy"][self.steps["left_nothing"].eq(True)].value_counts()
            for name, count in emptied.items():
                notes.append(f"{name} left no message at {count} steps, where an empty turn stood in")
        if self.is_live and self.outcomes["success"].eq(1).sum() == 0:
            notes.append("no episode succeeded, so success cannot tell the policies apart: try the offline test")
        return notes + stats.withheld_notes([*self.summary["withheld"], *self.tables["comparisons"]["withheld"]])

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that `save` writes, by name."""
        names = list(dict.fromkeys(self.summary["policy"]))
        baselines = [name for name in ("naive", "none") if name in names] or names[:1]
        comparisons = pd.concat([self.compare(name) for name in baselines])
        tables = {"outcomes": self.outcomes, "steps": self.steps, "policies": self.summary, "comparisons": comparisons}
        return tables | {"rules": self.rules} | ({"gate": self.gate} if len(self.gate) else {})

    def files(self) -> dict[str, bytes]:
        return super().files() | journals_of(self.work)

    def paired(self, policy: str, against: str) -> dict[str, Any]:
        """One uncorrected row of `compare`, with each policy at its first budget."""
        budgets = dict(reversed(self.provenance["arms"]))
        if unknown := {policy, against} - {*budgets}:
            raise PlanlensError(f"the policy {min(unknown)!r} was not run: choose among {', '.join(budgets)}")
        return self._test(self._values(policy, budgets[policy]) - self._values(against, budgets[against]))

    def estimate(self, means: np.ndarray, policy: str) -> stats.Estimate:
        """Of one outcome a task."""
        if self.is_live:
            return stats.rate_of_tasks(means)
        if policy == "none" and len(means):  # offline, its change from itself is zero by definition
            return stats.Estimate(0, 0, 0)
        return stats.mean_of_tasks(means, self._seed)

    def _values(self, policy: str, budget: str) -> pd.Series:
        return _arm(self.outcomes, policy, budget).set_index([self.task_column, self._repeat_column])[self.value]

    def _test(self, differences: pd.Series) -> dict[str, Any]:
        paired = differences.dropna()
        means = paired.groupby(level=0).mean().to_numpy(float)
        estimate = stats.bounded_mean(means, (-1, 1)) if self.is_live else stats.mean_of_tasks(means, self._seed)
        line = estimate.columns("difference")
        if self.is_live and len(means) == len(paired) > 0:
            gained, lost = int((means > 0).sum()), int((means < 0).sum())
            line |= {"p_mcnemar": stats.mcnemar(gained, lost)}
        return line | {"tasks": len(means), "p": stats.sign_flip(means, self._seed)}


def journal_of(work: Work, entry: Entry) -> str:
    return PILOT if entry.index < 0 else JOURNALS[work.provenance["settings"]["test"]]


def journals_of(work: Work) -> dict[str, bytes]:
    """The records as JSON Lines files, by name."""
    journals: dict[str, list[str]] = {}
    for entry, stored in work.results():
        journals.setdefault(journal_of(work, entry), []).append(to_json(stored.header["record"]) + "\n")
    return {name: "".join(lines).encode() for name, lines in journals.items()}


def _rules_in(log: Sequence[Record]) -> dict[str, None]:
    return dict.fromkeys(name for line in log for name in (*line.get("rules", ()), *line.get("broken", ())))


def right_steps(steps: pd.DataFrame) -> pd.Series:
    """An unreadable step is wrong, and one that the environment did not mark is left out."""
    return steps["correct"].mask(~steps["readable"].astype(bool), False).astype(float)


def _arm(table: pd.DataFrame, policy: str, budget: str) -> pd.DataFrame:
    return table[(table["policy"] == policy) & (table["budget"] == budget)]
