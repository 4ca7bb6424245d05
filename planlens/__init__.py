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
    "primitives.old": ["capture", "generate", "logprobs"],
    "storage.activations": ["Activations", "load_activations"],
    "pairing": ["decay", "decay_factor", "layer_sweep", "paired_diff"],
    "analyses.replay.replay": ["replay"],
    "analyses.replay.estimate": ["dry_run"],
    "analyses.replay.merge": ["merge_runs"],
    "analyses.replay.run": ["Run", "load_run"],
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
    "agents.endpoint": ["Endpoint"],
    "agents.context": ["PolicyContext"],
    "analyses.stress.estimate": ["dry_run_stress"],
    "analyses.stress.results": ["load_stress"],
    "analyses.stress.page": ["plot_stress"],
    "analyses.stress.experiment": ["record", "stress"],
    "edits.kinds": ["Ablate", "Add", "Hide", "Patch", "Project"],
    "analyses.heads": ["attribute_heads", "patch_heads"],
    "analyses.carry_over": ["carry_over"],
    "analyses.steering": ["steer"],
    "report.causal_plots": ["plot_carry_over", "plot_heads", "plot_steering"],
    "companion.verdict": ["MonitorContext", "Verdict"],
    "companion.monitors": ["Cascade", "RepetitionMonitor", "StepLimit"],
    "companion.llm": ["LLMMonitor"],
    "companion.probe": ["ProbeMonitor"],
    "companion.watch": ["Companion"],
    "analyses.companions.scan": ["scan"],
    "analyses.companions.training": ["train_companion"],
    "analyses.companions.comparison": ["compare_companions"],
    "environments.suite": ["companion_tasks"],
    "episodes.io": ["iter_episodes", "read_episodes", "write_episodes"],
    "analyses.audit.measure": ["audit"],
    "agents.lifetimes": ["LifetimePolicy"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:  # for editors and type checkers; a test holds the two lists together
    from planlens.agents.agent import Agent
    from planlens.agents.context import PolicyContext
    from planlens.agents.endpoint import Endpoint
    from planlens.agents.lifetimes import LifetimePolicy
    from planlens.analyses.audit.measure import audit
    from planlens.analyses.carry_over import carry_over
    from planlens.analyses.companions.comparison import compare_companions
    from planlens.analyses.companions.scan import scan
    from planlens.analyses.companions.training import train_companion
    from planlens.analyses.heads import attribute_heads, patch_heads
    from planlens.analyses.replay.estimate import dry_run
    from planlens.analyses.replay.merge import merge_runs
    from planlens.analyses.replay.replay import replay
    from planlens.analyses.replay.run import Run, load_run
    from planlens.analyses.steering import steer
    from planlens.analyses.stress.estimate import dry_run_stress
    from planlens.analyses.stress.experiment import record, stress
    from planlens.analyses.stress.page import plot_stress
    from planlens.analyses.stress.results import load_stress
    from planlens.companion.llm import LLMMonitor
    from planlens.companion.monitors import Cascade, RepetitionMonitor, StepLimit
    from planlens.companion.probe import ProbeMonitor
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
    from planlens.primitives.old import capture, generate, logprobs
    from planlens.probes.evaluate import evaluate_probe
    from planlens.probes.fit import fit_probe
    from planlens.probes.plots import plot_probe_sweep, plot_reliability
    from planlens.probes.probe import Probe, load_probe
    from planlens.probes.transfer import map_probe, transfer_probe
    from planlens.report.causal_plots import plot_carry_over, plot_heads, plot_steering
    from planlens.report.page import Report
    from planlens.report.plots import plot_decay, plot_heatmap, plot_layers
    from planlens.storage.activations import Activations, load_activations
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'planlens' has no attribute {name!r}")
        return getattr(importlib.import_module(f"planlens.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
