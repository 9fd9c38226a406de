"""Hears of an error in the training loop that the script catches, as its handler tells or exits.

Tracing the loop's frames would hear of every one, and would slow all of the job's Python.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from errdiag._checks.run.inside.batches import BatchSource
from errdiag._checks.run.inside.deaths import Deaths, identity_of, phase_of
from errdiag._checks.run.inside.frames import variables_of
from errdiag._checks.run.inside.loops import loop_around
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.pulse import BATCHES, PROGRESS
from errdiag._checks.run.records import RunFault, caught_topic
from errdiag._diagnose.stacks import is_user_file

_FAULTS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, NameError),
    *(OSError, RuntimeError, TypeError, ValueError),
)
_MOST_EXPLAINED = 20  # later ones are only counted
_FEWEST_IN_A_ROW = 3
_FEWEST_UNUSED = 8
_WENT_ON = "The script caught this and went on, without the work that it broke off."


@dataclass
class _Streak:
    """The errors that were caught since the last step."""

    first: RunFault
    batch: int  # the number of the one that the first came on
    count: int = 0
    has_gone_on: Callable[[], bool] = bool  # the loop, after the latest


class Catches:
    """One after which training never went on is the job's death. Any other is a warning."""

    def __init__(self, recorder: Recorder, steps: Steps, deaths: Deaths) -> None:
        self._recorder, self._steps, self._deaths = recorder, steps, deaths
        self._hooks = hooks = recorder.hooks("Errors that the script catches")
        self._handled = sys.exc_info  # a write may come when the modules have been taken down
        self._begin()
        recorder.on_fork.append(self._begin)
        recorder.on_training.append(functools.cache(hooks.guarded(self._watch_streams)))
        deaths.on_goodbye.append(hooks.guarded(self._on_goodbye))
        hooks.around(sys, "exit", before=self._on_telling)
        hooks.around(os, "_exit", before=self._on_telling)
        hooks.around(traceback.TracebackException, "__init__", before=self._on_traceback)
        hooks.when_imported("logging", self._watch_logging)

    def _begin(self) -> None:
        self._heard: object = None  # a handler may say much of one error
        self._streak: _Streak | None = None
        self._causes: set[str] = set()
        self._count = 0

    def _watch_streams(self) -> None:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            theirs = vars(stream).get("write")
            self._hooks.around(stream, "write", before=self._on_telling)
            if theirs is None:
                atexit.register(_release, stream, stream.write)

    def _watch_logging(self, logging: Any) -> None:
        # Not `handle`: a handler that walks the stack for its caller would find us.
        self._hooks.around(logging.Logger, "makeRecord", before=self._on_telling)

    def _on_telling(self, *_: Any, **__: Any) -> None:
        error = self._handled()[1]
        if error is not None and not self._recorder.record.has_said_goodbye and _is_a_fault(error):
            self._hear(error)

    def _on_traceback(
        self, _: Any, __: Any = None, error: Any = None, *___: Any, **kw: Any
    ) -> None:
        if isinstance(error, Exception) and error is self._handled()[1]:
            self._hear(error)

    def _hear(self, error: BaseException) -> None:
        progress = self._recorder.pulse.slots[PROGRESS]
        heard = (identity_of(error), id(error.__traceback__), progress)
        if heard == self._heard or not self._recorder.record.is_trainer:
            return
        self._heard = heard
        has_cost_work = self._has_broken_off_the_loop(error)
        if has_cost_work or self._deaths.is_in_the_loop(error):
            try:
                self._note(error, has_cost_work=has_cost_work)
            finally:  # the job goes on, and may have caught this to get its memory back
                for frame, _ in traceback.walk_tb(error.__traceback__):
                    variables_of(frame)

    def _has_broken_off_the_loop(self, error: BaseException) -> bool:
        """Whether it has left a training loop, or the model on the way to an update."""
        known, places = self._steps.loop, list(traceback.walk_tb(error.__traceback__))
        for depth, (frame, line) in enumerate(places):
            loop = loop_around(known, frame, line)
            if loop and (depth or frame.f_lineno not in loop):
                return True
        if not (places and places[0][0].f_code in known and (phase := phase_of(error))):
            return False
        handler, line = places[0]
        if not self._steps.site:
            return loop_around(known, handler, line) is not None
        # A later line may try an export, or an evaluation, after all the training.
        return line <= max(known[handler.f_code]) or phase == "update"

    def _note(self, error: BaseException, *, has_cost_work: bool) -> None:
        slots, source = self._recorder.pulse.slots, self._steps.batches.source
        fault = RunFault(failure=self._deaths.describe(error), time=time.time())
        is_new = caught_topic(fault.failure) not in self._causes
        fault = replace(self._explained(error, fault, is_new=is_new), step=self._steps.current)
        if has_cost_work or fault.failure.phase:
            self._warn(fault)
        if self._streak is None or self._streak.first.step != fault.step:
            self._streak = _Streak(fault, slots[BATCHES])
        self._streak.count += 1
        # With no loader, all that shows a loop to go on is that it did so after this error before.
        self._streak.has_gone_on = _is_read_again(source) if source else lambda: not is_new

    def _explained(self, error: BaseException, fault: RunFault, *, is_new: bool) -> RunFault:
        self._count += 1
        if is_new and len(self._causes) < _MOST_EXPLAINED:
            self._causes.add(caught_topic(fault.failure))
            self._deaths.die(error)  # as the job may hang in its clean-up, or be killed
            return self._recorder.record.death or fault
        return self._deaths.explained(error, fault) if self._count <= _MOST_EXPLAINED else fault

    def _warn(self, fault: RunFault) -> None:
        topic, failure = caught_topic(fault.failure), fault.failure
        if known := self._recorder.record.faults.get(topic):
            known.count += 1
            known.samples = sorted({*known.samples, *fault.samples})
            known.is_pinned &= fault.is_pinned or not fault.samples
        else:
            context = {**failure.context, "outcome": "survived"}
            failure = replace(failure, severity="warning", context=context, hint=_WENT_ON)
            known = replace(fault, failure=failure)
        if known.count <= _MOST_EXPLAINED or known.count.bit_count() == 1:
            self._recorder.add_fault(topic, known)

    def _on_goodbye(self) -> None:
        streak, record = self._streak, self._recorder.record
        if streak and streak.first.step == self._steps.current and not record.death:
            batches = self._recorder.pulse.slots[BATCHES] - streak.batch + 1
            have_all_failed = streak.count >= max(batches, _FEWEST_IN_A_ROW)
            if have_all_failed or not streak.has_gone_on():
                self._deaths.record(replace(streak.first, count=streak.count))
        elif not record.death and (unused := self._steps.batches.left_unused()) >= _FEWEST_UNUSED:
            self._recorder.not_checked(
                f"The last {unused:,} batches of the last pass that was trained on: they got no "
                "gradient. An `except` block that says nothing may have skipped them."
            )


def _release(stream: Any, hook: Any) -> None:
    """The hook makes a cycle, and a stream that is collected from one may lose what it holds."""
    if stream.write is hook:
        del stream.write


def _is_a_fault(error: BaseException) -> bool:
    """A script may also leave its loop by StopIteration, an alarm, or a class of its own."""
    file = getattr(sys.modules.get(type(error).__module__), "__file__", None)
    is_meant = isinstance(error, TimeoutError) or (file is not None and is_user_file(file))
    return isinstance(error, _FAULTS) and not is_meant


def _is_read_again(source: BatchSource) -> Callable[[], bool]:
    delivered = source.delivered
    return lambda: source.is_exhausted or source.delivered > delivered
