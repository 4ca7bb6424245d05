"""Measure which parts of an LLM agent's context the model still depends on.

The names here are the public interface. Each is imported on first use, so `import planlens` is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from planlens.version import __version__ as __version__

_HOMES = {
    "errors": ["PlanlensError", "PlanlensWarning"],
    "episodes.episode": ["Episode", "Message", "Span"],
    "episodes.plans": ["mark_plan", "move_plan_to_guard"],
    "episodes.examples": ["example_episodes"],
    "models.load": ["load_model"],
    "primitives": ["capture", "generate", "logprobs"],
    "activations.cache": ["Activations", "load_activations"],
    "pairing": ["decay", "decay_factor", "layer_sweep", "paired_diff"],
    "runs.replay": ["replay"],
    "runs.estimate": ["dry_run"],
    "runs.merge": ["merge_runs"],
    "runs.run": ["Run", "load_run"],
    "probes.probe": ["Probe", "load_probe"],
    "probes.fit": ["fit_probe"],
    "probes.evaluate": ["evaluate_probe"],
    "probes.transfer": ["map_probe", "transfer_probe"],
    "probes.plots": ["plot_probe_sweep", "plot_reliability"],
    "report.page": ["Report"],
    "report.plots": ["plot_decay", "plot_heatmap", "plot_layers"],
    "environments.base": ["Environment", "Observation"],
    "environments.errand": ["errand_tasks"],
    "environments.alfworld": ["alfworld_tasks"],
    "environments.hotpotqa": ["hotpotqa_tasks"],
    "agents.agent": ["Agent"],
    "serving.endpoint": ["Endpoint"],
    "agents.context": ["PolicyContext"],
    "agents.estimate": ["dry_run_stress"],
    "agents.results": ["load_stress"],
    "agents.page": ["plot_stress"],
    "agents.experiment": ["record", "stress"],
    "edits.kinds": ["Ablate", "Add", "Hide", "Patch", "Project"],
    "causal.heads": ["attribute_heads", "patch_heads"],
    "causal.carry": ["carry_over"],
    "causal.steering": ["steer"],
    "causal.plots": ["plot_carry_over", "plot_heads", "plot_steering"],
    "companion.verdict": ["MonitorContext", "Verdict"],
    "companion.monitors": ["Cascade", "RepetitionMonitor", "StepLimit"],
    "companion.llm": ["LLMMonitor"],
    "companion.probe": ["ProbeMonitor"],
    "companion.watch": ["Companion"],
    "companion.scan": ["scan"],
    "companion.training": ["train_companion"],
    "agents.comparison": ["compare_companions"],
    "environments.suite": ["companion_tasks"],
    "episodes.io": ["iter_episodes", "read_episodes", "write_episodes"],
    "auditing.measure": ["audit"],
    "agents.lifetimes": ["LifetimePolicy"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:  # for editors and type checkers; a test holds the two lists together
    from planlens.activations.cache import Activations, load_activations
    from planlens.agents.agent import Agent
    from planlens.agents.comparison import compare_companions
    from planlens.agents.context import PolicyContext
    from planlens.agents.estimate import dry_run_stress
    from planlens.agents.experiment import record, stress
    from planlens.agents.lifetimes import LifetimePolicy
    from planlens.agents.page import plot_stress
    from planlens.agents.results import load_stress
    from planlens.auditing.measure import audit
    from planlens.causal.carry import carry_over
    from planlens.causal.heads import attribute_heads, patch_heads
    from planlens.causal.plots import plot_carry_over, plot_heads, plot_steering
    from planlens.causal.steering import steer
    from planlens.companion.llm import LLMMonitor
    from planlens.companion.monitors import Cascade, RepetitionMonitor, StepLimit
    from planlens.companion.probe import ProbeMonitor
    from planlens.companion.scan import scan
    from planlens.companion.training import train_companion
    from planlens.companion.verdict import MonitorContext, Verdict
    from planlens.companion.watch import Companion
    from planlens.edits.kinds import Ablate, Add, Hide, Patch, Project
    from planlens.environments.alfworld import alfworld_tasks
    from planlens.environments.base import Environment, Observation
    from planlens.environments.errand import errand_tasks
    from planlens.environments.hotpotqa import hotpotqa_tasks
    from planlens.environments.suite import companion_tasks
    from planlens.episodes.episode import Episode, Message, Span
    from planlens.episodes.examples import example_episodes
    from planlens.episodes.io import iter_episodes, read_episodes, write_episodes
    from planlens.episodes.plans import mark_plan, move_plan_to_guard
    from planlens.errors import PlanlensError, PlanlensWarning
    from planlens.models.load import load_model
    from planlens.pairing import decay, decay_factor, layer_sweep, paired_diff
    from planlens.primitives import capture, generate, logprobs
    from planlens.probes.evaluate import evaluate_probe
    from planlens.probes.fit import fit_probe
    from planlens.probes.plots import plot_probe_sweep, plot_reliability
    from planlens.probes.probe import Probe, load_probe
    from planlens.probes.transfer import map_probe, transfer_probe
    from planlens.report.page import Report
    from planlens.report.plots import plot_decay, plot_heatmap, plot_layers
    from planlens.runs.estimate import dry_run
    from planlens.runs.merge import merge_runs
    from planlens.runs.replay import replay
    from planlens.runs.run import Run, load_run
    from planlens.serving.endpoint import Endpoint
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'planlens' has no attribute {name!r}")
        return getattr(importlib.import_module(f"planlens.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
