"""Installs the hooks, at the start of each Python process of the job."""

from __future__ import annotations

import importlib
import os
import pickle
from functools import partial
from typing import Any

from errdiag._checks.run.inside.answers import Answers
from errdiag._checks.run.inside.batches import Batches
from errdiag._checks.run.inside.catches import Catches
from errdiag._checks.run.inside.deaths import Deaths
from errdiag._checks.run.inside.handlers import Handlers
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.saves import Saves
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.inside.torch_loaders import TorchLoaders
from errdiag._checks.run.inside.torch_steps import TorchSteps
from errdiag._checks.run.records import PLAN_FILE
from errdiag._diagnose.stacks import remember_start_directory
from errdiag._probes.import_hooks import when_imported

_FRAMEWORKS = ("torch", "jax", "tensorflow")
_GRAIN = "grain._src.python.dataset.dataset"


def start(folder: str) -> None:
    try:
        with open(os.path.join(folder, PLAN_FILE), "rb") as file:
            plan = pickle.load(file)
    except OSError:  # this is another node, or the run is over
        return
    remember_start_directory(plan.directory)
    recorder = Recorder(folder, plan)
    recorder.check_in()
    steps = Steps(recorder, Batches(recorder))
    deaths = Deaths(recorder, steps)
    parts = Parts(recorder, steps, deaths, Saves(recorder, steps), Handlers(recorder))
    Answers(recorder, deaths)
    Catches(recorder, steps, deaths, parts.handlers)
    recorder.hooks("PyTorch").when_imported("torch", partial(_watch_torch, parts))
    for name in _FRAMEWORKS:
        when_imported(name, partial(_on_framework, parts, name))
    when_imported(_GRAIN, lambda _: _install(parts, "grain_loaders", "Grain's pipelines"))
    if plan.is_trial:
        _install(parts, "trial", "What a trial adds")
    if plan.error_handling is not None:
        _install(parts, "skipping", "The skipping of bad samples")


def _install(parts: Parts, module: str, subject: str) -> None:
    """Call the `install` of a module of this package, which is imported only now."""
    parts.recorder.hooks(subject).guarded(
        lambda: importlib.import_module(f"{__package__}.{module}").install(parts)
    )()


def _on_framework(parts: Parts, name: str, _: Any) -> None:
    frameworks = parts.recorder.record.frameworks
    frameworks.append(name)
    parts.recorder.write()
    if len(frameworks) == 1:
        _install(parts, "gauges", "The curves of the loss and the memory")
    if name == "jax":
        _install(parts, "for_jax", "JAX")
    if name in ("torch", "jax"):
        _install(parts, "learning", "Whether the model learns")


def _watch_torch(parts: Parts, torch: Any) -> None:
    # torch.compile must not take our hooks for part of the model.
    hooks = parts.recorder.hooks("Compiled code")
    hooks.when_imported("torch._dynamo", lambda dynamo: dynamo.trace_rules.add("errdiag"))
    TorchLoaders(parts.recorder, parts.steps, parts.deaths)
    parts.torch_steps = TorchSteps(parts.recorder, parts.steps, torch)
    _install(parts, "step_errors", "The field and the row of an index error")
    _install(parts, "refusals", "A loss or a gradient that the script refuses")
