"""What passes between the scan and the runner of train steps."""

from __future__ import annotations

from dataclasses import dataclass, field

from errdiag._core.failure import Failure


@dataclass
class StepOutcome:
    """One step's result. An error among `failures` means that its state was rolled back."""

    failures: list[Failure] = field(default_factory=list)
    exception: BaseException | None = None  # what the step raised; it stays in the worker
    loss: float | None = None
    seconds: float = 0.0  # without compiling
    compile_seconds: float = 0.0
    poisoned: bool = False  # this process cannot run another step, and must be replaced
