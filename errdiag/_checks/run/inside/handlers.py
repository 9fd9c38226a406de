"""Hears of the error that an `except` block is handling, as that block prints, logs or exits.

Tracing the loop's frames would hear of every one, and would slow all of the job's Python.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from errdiag._checks.run.inside.deaths import identity_of
from errdiag._checks.run.inside.frames import variables_of
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.pulse import PROGRESS
from errdiag._diagnose.stacks import is_user_file
from errdiag._probes.patching import Hooks

_FAULTS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, NameError),
    *(OSError, RuntimeError, TypeError, ValueError),
)


class Handlers:
    """`listener` gets each such error of a trainer once, and must not keep it."""

    def __init__(
        self, recorder: Recorder, hooks: Hooks, listener: Callable[[BaseException], None]
    ) -> None:
        self._recorder, self._hooks, self._listener = recorder, hooks, listener
        self._handled = sys.exc_info  # a write may come when the modules have been taken down
        self._heard: object = None
        recorder.on_training.append(functools.cache(hooks.guarded(self._watch_streams)))
        hooks.around(sys, "exit", before=self._on_telling)
        hooks.around(os, "_exit", before=self._on_telling)
        hooks.around(traceback.TracebackException, "__init__", before=self._on_traceback)
        hooks.when_imported("logging", self._watch_logging)

    def _watch_streams(self) -> None:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            theirs = vars(stream).get("write")
            self._hooks.around(stream, "write", before=self._on_telling)
            if theirs is None:
                atexit.register(_release, stream, stream.write)

    def _watch_logging(self, logging: Any) -> None:
        # Not `handle`: a log handler that walks the stack for its caller would find us.
        self._hooks.around(logging.Logger, "makeRecord", before=self._on_telling)

    def _on_telling(self, *_: Any, **__: Any) -> None:
        error = self._handled()[1]
        if error is not None and not self._recorder.record.has_said_goodbye and _is_a_fault(error):
            self._hear(error)

    def _on_traceback(
        self, _: Any, __: Any = None, error: Any = None, *___: Any, **____: Any
    ) -> None:
        if isinstance(error, Exception) and error is self._handled()[1]:
            self._hear(error)

    def _hear(self, error: BaseException) -> None:
        heard = (identity_of(error), id(error.__traceback__), self._recorder.pulse.slots[PROGRESS])
        if heard != self._heard and self._recorder.record.is_trainer:
            self._heard = heard
            try:
                self._listener(error)
            finally:  # the job goes on, and may have caught this to get its memory back
                for frame, _ in traceback.walk_tb(error.__traceback__):
                    variables_of(frame)


def _release(stream: Any, hook: Any) -> None:
    """The hook makes a cycle, and a stream that is collected from one may lose what it holds."""
    if stream.write is hook:
        del stream.write


def _is_a_fault(error: BaseException) -> bool:
    """A script may also leave its loop by StopIteration, an alarm, or a class of its own."""
    file = getattr(sys.modules.get(type(error).__module__), "__file__", None)
    is_meant = isinstance(error, TimeoutError) or (file is not None and is_user_file(file))
    return isinstance(error, _FAULTS) and not is_meant
