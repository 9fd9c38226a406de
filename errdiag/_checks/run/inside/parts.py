"""What a process's hooks share, and what a further set of hooks builds on."""

from __future__ import annotations

from dataclasses import dataclass

from errdiag._checks.run.inside.deaths import Deaths
from errdiag._checks.run.inside.handlers import Handlers
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.saves import Saves
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.inside.torch_steps import TorchSteps


@dataclass
class Parts:
    recorder: Recorder
    steps: Steps
    deaths: Deaths
    saves: Saves
    handlers: Handlers
    torch_steps: TorchSteps | None = None  # set before any other hook on the import of torch runs
