"""What passes between the scan and the runner of train steps."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from errdiag._failure import Failure


class Watchdog(Protocol):
    """The controller's clock on the current step, as the worker sees it."""

    def pause(self) -> None:
        """Stop the clock, for a compilation. Calls nest, and may come from any thread."""

    def resume(self) -> None:
        """Undo one `pause`."""

    def investigating(self, known: Failure, seconds: float) -> AbstractContextManager[None]:
        """Guard a replay. If the worker dies inside, or stays there for over `seconds`, the
        controller reports `known` for this step, with the reason, and not a crash or a hang."""


@dataclass
class StepOutcome:
    """One step's result. An error among `failures` means that its state was rolled back."""

    failures: list[Failure] = field(default_factory=list)
    exception: BaseException | None = None  # what the step raised; it stays in the worker
    loss: float | None = None
    seconds: float = 0.0  # without compiling
    compile_seconds: float = 0.0
    poisoned: bool = False  # this process cannot run another step, and must be replaced
