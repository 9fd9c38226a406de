"""Counts a process's steps and judges their losses, whatever the framework."""

from __future__ import annotations

import _thread
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType, FrameType

from errdiag._checks.run.inside.batches import Batch, Batches
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.pulse import PROGRESS, STEPS
from errdiag._checks.run.records import NON_FINITE, RunFault
from errdiag._core.failure import Failure, Location
from errdiag._diagnose.stacks import choose_locations, is_user_file

_STEPS_BETWEEN_READS = 25
_FEWEST_BETWEEN_READS = 4
_MOST_BETWEEN_READS = 100
_SECONDS_BETWEEN_READS = 10.0
_FEWEST_SECONDS = 1.0
_FIRST_SAMPLES, _STEPS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_SAMPLES = 32, 10, 0.25


@dataclass(frozen=True)
class StepReading:
    """What became known of one step, once its numbers were read from the device."""

    step: int
    losses: Sequence[tuple[float, Batch | None]]  # one for each backward pass
    time: float
    rate: float | None = None  # of PyTorch's optimizers


class Steps:
    def __init__(self, recorder: Recorder, batches: Batches) -> None:
        self._recorder, self.batches = recorder, batches
        self.on_step: list[Callable[[int], None]] = []  # with the number completed
        self.on_sample: list[Callable[[int], None]] = []  # the same, for only some quick steps
        self.on_reading: list[Callable[[StepReading], None]] = []
        self._begin()
        recorder.on_fork.append(self._begin)

    def _begin(self) -> None:
        self.count = 0
        self.thread = 0  # that which takes them
        self.is_spoiled = False  # the weights are no longer finite
        self.site: tuple[Location, ...] = ()  # the user's lines that led to the first update
        self.loop: dict[CodeType, set[int]] = {}  # the lines known to be in the training loop
        self._read_at = (0, time.monotonic())
        self._sample_due = 0.0

    @property
    def current(self) -> int | None:
        """The step that a fault now belongs to. None before a batch is first asked for."""
        return self.count if self._recorder.pulse.slots[PROGRESS] else None

    def begin_update(self) -> None:
        """Note that gradients are about to be taken."""
        self._recorder.progress()
        if not self.site:
            frames = self.mark_loop()
            stack = (Location(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames)
            self.site = choose_locations(stack, self._recorder.plan.depth)

    def mark_loop(self) -> list[FrameType]:
        """Take the user's lines that led here for part of the loop. Returns the whole stack."""
        frames = [sys._getframe(1)]
        while caller := frames[-1].f_back:
            frames.append(caller)
            if is_user_file(caller.f_code.co_filename):
                self.loop.setdefault(caller.f_code, set()).add(caller.f_lineno)
        return frames[1:]

    def complete(self) -> None:
        """Count a step. Now and then, that has the numbers which were held back read."""
        recorder = self._recorder
        recorder.progress()
        self.count = recorder.pulse.slots[STEPS] = self.count + 1
        self.thread = _thread.get_ident()
        self.batches.finish()
        step, then = self._read_at
        now = time.monotonic()
        if self.count - step >= _steps_between_reads(step, now - then):
            self._read_at = (self.count, now)
            recorder.flush()
        is_regular = self.count <= _FIRST_SAMPLES or not self.count % _STEPS_BETWEEN_SAMPLES
        if is_regular or now >= self._sample_due:
            self._sample_due = now + _SECONDS_BETWEEN_SAMPLES
            for listener in self.on_sample:
                listener(self.count)
        for listener in self.on_step:
            listener(self.count)

    def read(self, reading: StepReading) -> None:
        """Judge the losses of a step. Readings come in order."""
        if reading.losses:
            self._recorder.pulse.loss = sum(loss for loss, _ in reading.losses)
        known = self._recorder.record.faults.get(NON_FINITE)
        bad = next(((loss, b) for loss, b in reading.losses if not math.isfinite(loss)), None)
        if bad and (known is None or known.failure.severity == "warning"):
            self._bad_loss(reading, *bad, earlier=known)
        elif reading.losses and known and not bad and not self.is_spoiled:
            self._recovered(known, reading.step)
        for listener in self.on_reading:
            listener(reading)

    def spoil(self, reading: StepReading, name: str, *, since: int | None = None) -> None:
        """The weight `name` was found non-finite after that step, and finite after step `since`."""
        if self.is_spoiled:
            return
        self.is_spoiled = True
        known = self._recorder.record.faults.get(NON_FINITE)
        first = reading.step if since is None else since + 1
        if known and (known.failure.severity != "warning" or (known.step or 0) >= first):
            context = {**known.failure.context, "poisoned": name}
            failure = replace(known.failure, severity="error", context=context)
            self._recorder.add_fault(NON_FINITE, replace(known, failure=failure))
            return
        is_exact = first == reading.step
        when = "in this step" if is_exact else f"in one of the steps {first} to {reading.step}"
        message = f"the loss was finite, but {name} stopped being finite {when}"
        failure = self.failure(message, "update", {"poisoned": name})
        batches = [batch for _, batch in reading.losses if batch and is_exact]
        samples = [index for batch in batches for index in batch.indices]
        fault = RunFault(
            failure=failure, time=reading.time, step=first, samples=samples, is_step_known=is_exact
        )
        self._recorder.add_fault(NON_FINITE, fault)

    def _bad_loss(
        self, reading: StepReading, loss: float, batch: Batch | None, earlier: RunFault | None
    ) -> None:
        message = f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
        failure = self.failure(message, "loss", {"dataset": batch.source} if batch else {})
        fault = RunFault(
            failure=replace(failure, phase="forward"),
            time=reading.time,
            step=reading.step,
            samples=list(batch.indices) if batch else [],
            count=earlier.count + 1 if earlier else 1,
        )
        self._recorder.add_fault(NON_FINITE, fault)

    def _recovered(self, known: RunFault, step: int) -> None:
        # Beside a bad gradient the loss is finite, so only a whole step shows a recovery.
        is_stuck = known.failure.kind == "gradient" and step >= self.count
        if known.failure.severity != "warning" and not is_stuck:
            message = f"{known.failure.message}, and is finite again in later steps"
            failure = replace(known.failure, message=message, severity="warning")
            self._recorder.add_fault(NON_FINITE, replace(known, failure=failure))

    def failure(self, message: str, kind: str, context: dict[str, str]) -> Failure:
        """It has no location: the line of the update is not the one that made the value."""
        context |= {"seen_at": str(self.site[0])} if self.site else {}
        return Failure("non-finite", message, category="compute", kind=kind, context=context)


def _steps_between_reads(last: int, seconds: float) -> int:
    """After a read at step `last`, so many `seconds` ago. Each read leaves the device idle."""
    if last < _FEWEST_BETWEEN_READS:
        return last
    if seconds > _SECONDS_BETWEEN_READS:
        return _FEWEST_BETWEEN_READS
    if seconds < _FEWEST_SECONDS and last > 4 * _STEPS_BETWEEN_READS:
        return min(last // 4, _MOST_BETWEEN_READS)
    return min(last, _STEPS_BETWEEN_READS)
