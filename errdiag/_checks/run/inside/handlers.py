"""Hears what a trainer prints or logs, and the error that it is handling then, or as it exits.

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
from errdiag._checks.run.inside.frames import is_in_a_debugger, variables_of
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.pulse import PROGRESS
from errdiag._diagnose.stacks import is_user_file

_FAULTS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, NameError),
    *(OSError, RuntimeError, TypeError, ValueError),
)


class Handlers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hooks = hooks = recorder.hooks("Errors that the script catches")
        #: Each gets an error of a trainer once, and must not keep it.
        self.on_error: list[Callable[[BaseException], None]] = []
        self.on_text: list[Callable[[str], object]] = []  # all that is printed or logged
        self._heard: object = None
        recorder.on_training.append(functools.cache(hooks.guarded(self._watch_streams)))
        hooks.around(sys, "exit", before=self._on_telling)
        hooks.around(os, "_exit", before=self._on_telling)
        hooks.around(traceback.TracebackException, "__init__", before=self._on_traceback)
        hooks.when_imported("logging", self._watch_logging)

    def _watch_streams(self) -> None:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            theirs = vars(stream).get("write")
            self._hooks.around(stream, "write", before=self._on_write)
            if theirs is None:
                atexit.register(_release, stream, stream.write)

    def _watch_logging(self, logging: Any) -> None:
        # Not `handle`: a log handler that walks the stack for its caller would find us.
        self._hooks.around(logging.Logger, "makeRecord", after=self._on_record)

    def _on_record(self, record: Any, *_: Any, **__: Any) -> None:
        self._on_write(record.msg)

    def _on_write(self, text: Any = None, *_: Any, **__: Any) -> None:
        self._on_telling()
        if self._recorder.is_training and type(text) is str:
            for listener in self.on_text:
                listener(text)

    def _on_telling(self, *_: Any, **__: Any) -> None:
        error = sys.exc_info()[1] if self._recorder.is_training else None
        if error is not None and _is_a_fault(error):
            self._hear(error)

    def _on_traceback(
        self, _: Any, __: Any = None, error: Any = None, *___: Any, **____: Any
    ) -> None:
        handled = sys.exc_info()[1] if self._recorder.is_training else None
        if isinstance(error, Exception) and error is handled:
            self._hear(error)

    def _hear(self, error: BaseException) -> None:
        heard = (identity_of(error), id(error.__traceback__), self._recorder.pulse.slots[PROGRESS])
        if heard != self._heard and not is_in_a_debugger():
            self._heard = heard
            try:
                for listener in self.on_error:
                    listener(error)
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
