"""How a running check tells of its progress and learns that it should stop."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Sequence
from dataclasses import dataclass

from errdiag._core.report import Finding


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A check so far. With the unit `byte`, `done` and `total` are shown as sizes."""

    activity: str
    unit: str
    done: int = 0
    total: int | None = None
    failed: int = 0
    facts: Sequence[str] = ()  # more for the line of counts, such as the loss
    findings: Sequence[Finding] = ()  # worst first


class Monitor:
    """Shows nothing and never asks to stop; the command line passes one that does both."""

    #: Set by Ctrl-C or SIGTERM. A check polls it, and returns what it has with `Report.signal`.
    stop_signal: int | None = None

    def prepare(self) -> None:
        """Load what the report will need, now that a job runs and nobody waits for errdiag."""

    def wants_progress(self) -> bool:
        """Whether it is time for `show`. Cheap, so that a `Progress` is built only when due."""
        return False

    def show(self, progress: Progress) -> None:
        """Take the latest state."""

    def say(self, text: str) -> None:
        """Pass on text that should not wait for the report, such as a traceback."""

    def relay(self, descriptor: int, data: bytes) -> None:
        """Pass on a watched job's own output, as it is. Any thread may call this."""
        rest = memoryview(data)
        while rest:
            select.select([], [descriptor], [])  # another process may have made it non-blocking
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(descriptor, rest) :]

    def release_terminal(self) -> None:
        """Stop drawing for good, as a debugger is about to start."""
