"""Shows a watched job: its own output as it is, and the live table in the terminal's last rows."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator

from errdiag._cli.console import make_console
from errdiag._cli.monitor import TerminalMonitor
from errdiag._core.monitor import Monitor, Progress
from errdiag._settings import ErrorHandlingConfig

_STDERR = 2
_LEAST_HEIGHT = 10
_SAVE, _RESTORE, _DOWN = "\x1b7", "\x1b8", "\x1bD"
_WHOLE_SCREEN = "\x1b[r"
_UNFINISHED = re.compile(
    rb"\x1b(?:\[[0-9;?]*|\][^\x07\x1b]*)?\Z|[\xc0-\xff]\Z|[\xe0-\xff].\Z|[\xf0-\xff]..\Z"
)


class JobMonitor(TerminalMonitor):
    """The job scrolls in the rows above the table, so its progress bars never meet ours."""

    def __init__(self, config: ErrorHandlingConfig, *, quiet: bool) -> None:
        super().__init__(config, quiet=quiet)
        self._lock = threading.RLock()  # the job's output comes from other threads
        self._last = b"\n"  # the end of what went to standard error
        self._taken = (0, 0)  # the height of the screen, and the rows that the table has

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = signal.getsignal(signal.SIGTSTP)
        if previous == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._on_suspend)
        try:
            with super().watching():
                yield
        finally:
            signal.signal(signal.SIGTSTP, previous)

    def _on_suspend(self, number: int, frame: object) -> None:
        """Ctrl-Z must give the shell its whole screen."""
        self._give_back()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._on_suspend)

    def prepare(self) -> None:
        importlib.import_module("errdiag._render.table")

    def relay(self, descriptor: int, data: bytes) -> None:
        if descriptor != _STDERR:
            return super().relay(descriptor, data)
        with self._lock:
            self._last = (self._last + data[-64:])[-64:]
            return super().relay(descriptor, data)

    def say(self, text: str) -> None:
        with self._lock:
            self._end_the_line()
            super().say(text)

    def release_terminal(self) -> None:
        super().release_terminal()
        self._give_back()
        if os.isatty(_STDERR):
            self._end_the_line()

    def _end_the_line(self) -> None:
        if not self._last.endswith(b"\n"):
            self._write("\n")
            self._last = b"\n"

    def _is_summary_due(self, progress: Progress, now: float) -> bool:
        """The job's own output shows that it is alive."""
        before = {finding.fingerprint for finding in self._printed.findings}
        is_new = any(finding.fingerprint not in before for finding in progress.findings)
        return is_new or (bool(before) and self._has_news(progress, now))

    def _draw(self, progress: Progress, elapsed: float, rate: float | None) -> bool:
        from errdiag._render import live

        console = make_console(sys.stderr)
        width, height = os.get_terminal_size(_STDERR)
        if console.is_dumb_terminal or height < _LEAST_HEIGHT or not _is_in_the_foreground():
            return False
        console.size = (width, height)
        rows = min(self._config.report_top_n_exception_types, max((height // 2 - 6) // 3, 1))
        with console.capture() as captured:
            console.print(live.live_view(progress, live.Pace(elapsed, rate), rows, width))
        lines = captured.get().splitlines()[: height // 2]
        with self._lock:
            if not _UNFINISHED.search(self._last):
                self._take(height, len(lines))
                top = height - len(lines) + 1
                drawn = (f"\x1b[{top + n};1H\x1b[0m\x1b[2K{line}" for n, line in enumerate(lines))
                self._write(_SAVE, *drawn, _RESTORE)
        return True

    def _take(self, height: int, rows: int) -> None:
        if self._taken != (height, rows):
            self._give_back()
            room = f"{_DOWN * rows}\x1b[{rows}A"  # scrolls if the cursor is among those rows
            self._write(room, _SAVE, f"\x1b[1;{height - rows}r", _RESTORE)
            self._taken = (height, rows)

    def _give_back(self) -> None:
        with self._lock:
            (height, rows), self._taken = self._taken, (0, 0)
            if rows:
                with contextlib.suppress(OSError):
                    now = os.get_terminal_size(_STDERR).lines
                    # After a change of size, all that is known is that it lies below the cursor.
                    erase = f"\x1b[{height - rows + 1};1H\x1b[J" if now == height else "\x1b[J"
                    self._write(_SAVE, erase, _WHOLE_SCREEN, _RESTORE)

    def _write(self, *pieces: str) -> None:
        with contextlib.suppress(OSError):
            data = "".join(pieces).encode(sys.stderr.encoding, "backslashreplace")
            Monitor().relay(_STDERR, data)


def _is_in_the_foreground() -> bool:
    try:
        return os.tcgetpgrp(_STDERR) == os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return True
