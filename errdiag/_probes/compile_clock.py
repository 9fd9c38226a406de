"""Keeps compilation out of the timeout, and adds up the time that it takes."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from errdiag._probes.import_hooks import when_imported
from errdiag._probes.watchdog import Watchdog

# Tracing runs the user's Python, which may never return: after this long the timeout runs again.
LONGEST_TRACING = 60.0


class _Clock:
    """Compilations nest, and several threads may be compiling at once."""

    def __init__(self) -> None:
        self.watchdog: Watchdog | None = None
        self.seconds = 0.0
        self._lock = threading.RLock()
        self._open = 0
        self._since = 0.0
        self._paused = False
        self._timer: threading.Timer | None = None

    def start(self, *, tracing: bool = False) -> None:
        with self._lock:
            self._open += 1
            if self._open > 1:
                return
            self._since = time.perf_counter()
            if self.watchdog is not None:
                self.watchdog.pause()
                self._paused = True
                if tracing:
                    self._timer = threading.Timer(LONGEST_TRACING, self._resume)
                    self._timer.daemon = True
                    self._timer.start()

    def stop(self) -> None:
        with self._lock:
            if not self._open:
                return
            self._open -= 1
            if not self._open:
                self.seconds += time.perf_counter() - self._since
                self._resume()

    def _resume(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._paused and self.watchdog is not None:
                self.watchdog.resume()
            self._paused = False


_CLOCK = _Clock()


def exclude_compilation(watchdog: Watchdog) -> None:
    """Pause `watchdog` whenever JAX or torch.compile compiles. Neither is imported here."""
    listening = _CLOCK.watchdog is not None
    _CLOCK.watchdog = watchdog
    if not listening:
        when_imported("jax", _listen_to_jax)
        when_imported("torch._dynamo", _listen_to_torch)


def seconds_compiling() -> float:
    """All the time spent on compilation since `exclude_compilation`."""
    return _CLOCK.seconds


def _listen_to_jax(_: Any) -> None:
    """This runs inside the user's `import jax`. A step scan reports hooks that do not fit."""
    with contextlib.suppress(Exception):
        from errdiag._nan.for_jax.hooks import calls, executables

        executables.prepare()
        calls.listen_to_compilation(lambda tracing: _CLOCK.start(tracing=tracing), _CLOCK.stop)
        calls.keep_the_fast_path()


def _listen_to_torch(dynamo: Any) -> None:
    if handler := getattr(dynamo, "callback_handler", None):
        handler.register_start_callback(lambda *_: _CLOCK.start())
        handler.register_end_callback(lambda *_: _CLOCK.stop())
