"""Judges the errors that a script catches, by what they have cost its training."""

from __future__ import annotations

import functools
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from errdiag._checks.run.inside.batches import BatchSource
from errdiag._checks.run.inside.deaths import Deaths, phase_of
from errdiag._checks.run.inside.handlers import Handlers
from errdiag._checks.run.inside.loops import loop_around
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.pulse import BACKWARDS, BATCHES
from errdiag._checks.run.records import RunFault, caught_topic

_MOST_EXPLAINED = 20  # later ones are only counted
_FEWEST_IN_A_ROW = 3
_FEWEST_UNUSED = 8
_WENT_ON = "The script caught this and went on, without the work that it broke off."


@dataclass
class _Catch:
    fault: RunFault
    batch: int  # how many had come
    backwards: int  # and how many backward passes had begun
    is_after_backward: bool  # or in it
    has_gone_on: Callable[[], bool]  # its loop


class Catches:
    """One after which training never went on is the job's death. Any other is a warning."""

    def __init__(
        self, recorder: Recorder, steps: Steps, deaths: Deaths, handlers: Handlers
    ) -> None:
        self._recorder, self._steps, self._deaths = recorder, steps, deaths
        hooks = recorder.hooks("Errors that the script catches")
        # Not before there is a suspect, as every batch pays for a listener.
        self._listen_to_batches = functools.cache(
            lambda: steps.batches.on_delivery.append(hooks.guarded(self._on_delivery))
        )
        self._begin()
        recorder.on_fork.append(self._begin)
        deaths.on_goodbye.append(hooks.guarded(self._on_goodbye))
        handlers.on_error.append(self._judge)

    def _begin(self) -> None:
        self._streak: tuple[_Catch, _Catch, int] | None = None  # the first, the last, how many
        self._suspect: _Catch | None = None  # worth a warning if its batch gets no gradient
        self._causes: set[str] = set()
        self._count = 0

    def _judge(self, error: BaseException) -> None:
        slots, source = self._recorder.pulse.slots, self._steps.batches.source
        has_cost_work, phase = self._has_broken_off_the_loop(error), phase_of(error)
        may_be_fatal = has_cost_work or self._deaths.is_in_the_loop(error)
        # As one that `training_step` or a decorator catches, which are no part of the loop.
        is_the_models = source and phase == "forward" and sys.modules["torch"].is_grad_enabled()
        if not (may_be_fatal or is_the_models):
            return
        fault, is_new = self._account_of(error, may_be_fatal=may_be_fatal)
        # With no loader, all that shows a loop to go on is that it did after this error before.
        has_gone_on = _goes_on(source) if source else lambda: not is_new
        is_late = phase in ("backward", "update")
        catch = _Catch(fault, slots[BATCHES], slots[BACKWARDS], is_late, has_gone_on)
        if has_cost_work or (may_be_fatal and fault.failure.phase):
            self._warn(fault)
        else:
            self._suspect = catch
            self._listen_to_batches()
        last = catch if may_be_fatal else replace(catch, has_gone_on=lambda: True)
        first, _, count = self._current_streak() or (catch, catch, 0)
        self._streak = (first, last, count + 1)

    def _current_streak(self) -> tuple[_Catch, _Catch, int] | None:
        """The errors that were caught since training last got any further."""
        if not self._streak or (last := self._streak[1]).fault.step != self._steps.current:
            return None
        has_had_gradients = last.backwards != self._recorder.pulse.slots[BACKWARDS]
        return None if has_had_gradients and not last.is_after_backward else self._streak

    def _on_delivery(self, *_: Any) -> None:
        suspect, self._suspect = self._suspect, None
        backwards = self._recorder.pulse.slots[BACKWARDS]
        if suspect and suspect.backwards == backwards and suspect.has_gone_on():
            self._warn(suspect.fault)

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

    def _account_of(self, error: BaseException, *, may_be_fatal: bool) -> tuple[RunFault, bool]:
        """And whether it is the first of its class and line."""
        fault = RunFault(failure=self._deaths.describe(error), time=time.time())
        topic = caught_topic(fault.failure)
        is_new = topic not in self._causes
        self._count += 1
        if is_new and may_be_fatal and len(self._causes) < _MOST_EXPLAINED:
            self._causes.add(topic)
            self._deaths.die(error)  # as the job may hang in its clean-up, or be killed
            fault = self._recorder.record.death or fault
        elif self._count <= _MOST_EXPLAINED:
            fault = self._deaths.explained(error, fault)
        return replace(fault, step=self._steps.current), is_new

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
        self._on_delivery()
        if self._recorder.record.death:
            return
        if streak := self._current_streak():
            first, last, count = streak
            batches = self._recorder.pulse.slots[BATCHES] - first.batch + 1
            if count >= max(batches, _FEWEST_IN_A_ROW) or not last.has_gone_on():
                self._deaths.record(replace(first.fault, count=count))
        elif (unused := self._steps.batches.left_unused()) >= _FEWEST_UNUSED:
            self._recorder.not_checked(
                f"The last {unused:,} batches of the last pass that was trained on: they got no "
                "gradient. The script may have skipped them for an error that it does not tell."
            )


def _goes_on(source: BatchSource) -> Callable[[], bool]:
    """Tells later whether the pass that is now under way has been asked for another batch."""
    iterator, delivered, ends = source.iterator, source.delivered, source.pass_ends
    return lambda: (
        source.is_exhausted
        or source.pass_ends != ends
        or (source.iterator is iterator and source.delivered > delivered)
    )
