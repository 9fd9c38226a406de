"""Tells whether the processes that outlive a command are still at work."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

import psutil

from errdiag._processes import tree

_WORK = (0.1, 1 << 17)  # the CPU seconds or written bytes that show a process to be working
_LONGEST_PAUSE = 0.2


class Leftovers:
    def __init__(self) -> None:
        self._first: float | None = None
        self._work: dict[int, tuple[float, int]] = {}
        self.needed = 0.0  # when there was last a reason to wait

    def have_worked(self, members: Sequence[psutil.Process]) -> bool:
        if self._first is None:
            self._first = self.needed = time.monotonic()
        has_worked = False
        for member in members:
            now = tree.work_done(member)
            then = self._work.setdefault(member.pid, now)
            if any(a - b > least for a, b, least in zip(now, then, _WORK, strict=True)):
                self._work[member.pid], has_worked = now, True
        return has_worked

    def pause(self) -> float:
        """Short at first: most, such as Python's resource tracker, are just about to end."""
        return min(time.monotonic() - (self._first or 0) + 0.01, _LONGEST_PAUSE)

    def names(self, members: Sequence[psutil.Process]) -> str:
        with contextlib.suppress(psutil.Error):
            return ", ".join(sorted({member.name() for member in members}))
        return ""
