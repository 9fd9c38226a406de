"""Reads the losses that were held back and the state as it is now, and reports what went bad."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from errdiag._checks.run.inside.batches import Batch
from errdiag._checks.run.inside.for_jax import checks, local
from errdiag._checks.run.inside.for_jax.programs import CompiledProgram
from errdiag._checks.run.inside.for_jax.states import Judged, named_state
from errdiag._checks.run.inside.for_jax.tape import Tape, TapedCall
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import StepReading, Steps
from errdiag._checks.run.records import NON_FINITE, RunFault

_MOST_EAGER_REPLAYS = 10
_DYING_SECONDS = 5.0
_LET_GO = "The weights after the last few steps, as the script had let go of them."


@dataclass
class HeldBack:
    """The losses of one call's steps, still on their device."""

    step: int
    updates: int
    time: float
    losses: list[tuple[local.Loss, Batch | None]]


class State:
    """A program's outputs, or else weights with their `names`. Large ones are not kept alive."""

    def __init__(
        self,
        program: CompiledProgram,
        step: int,
        values: list[Any],
        is_weak: bool,
        names: list[str] | None = None,
    ) -> None:
        self.program, self.step, self._is_weak, self._names = program, step, is_weak, names
        self._values = list(map(weakref.ref, values)) if is_weak else values

    def named(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its weights, and the rest."""
        values = [value() for value in self._values] if self._is_weak else self._values
        if self._names is None:
            return named_state(self.program, values)
        return dict(zip(self._names, values, strict=True)), {}


class StateChecks:
    def __init__(self, recorder: Recorder, steps: Steps, tape: Tape) -> None:
        self._recorder, self._steps, self._tape = recorder, steps, tape
        self.held: list[HeldBack] = []
        self._states: dict[int, State] = {}  # by owner
        self._judged = Judged()
        self._last = StepReading(0, [], time.time())
        self._finite_after = -1  # the last step after which all weights were finite
        self._traced: RunFault | None = None  # until weights that came after it prove to be finite
        self._skipped: RunFault | None = None  # the first bad loss that the weights have outlived
        self._replays = 0
        self._has_had_a_bad_loss = False
        plan = recorder.plan
        self._is_tracing = plan.ends_at_a_fault
        tape.is_unlimited = self._is_tracing and (plan.trace_step or 0) <= 1
        if plan.trace_step is not None:
            steps.on_step.append(recorder.hooks("--trace-step").guarded(self._near_the_step))

    def meet(self, program: CompiledProgram, operands: Sequence[Any]) -> None:
        if not self._judged.is_new(program):
            return
        self.check(is_between_steps=False)  # or what other steps have spoiled would pass
        with local.looking():
            self._judged.meet(program, operands)
        if program.outline.writes_in_place:
            self._recorder.not_checked("Weights in mutable arrays. Their losses were read.")

    def hold(self, state: State) -> None:
        self._states[state.program.owner] = state

    def forget(self) -> None:
        self.held, self._states = [], {}

    def examine_eager(
        self, call: TapedCall, operands: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        if self._traced or self._replays >= _MOST_EAGER_REPLAYS or self._steps.is_spoiled:
            return
        with local.looking():
            if not any(map(any, local.non_finite(outputs))):
                return
        self._replays += 1
        self._traced = self.inquest().of_eager(call, operands, outputs)

    def examine_exception(
        self, call: TapedCall, operands: Sequence[Any], fault: RunFault
    ) -> RunFault:
        """`fault`, with the samples of the call that raised, and in a trial its guilty row."""
        found: RunFault = self.inquest().of_exception(call, operands, fault, self._is_tracing)
        return found

    def check(self, *, is_between_steps: bool) -> None:
        held, states = self.held, list(self._states.values())
        if not (held or states) or (self._recorder.record.death and not _is_ready(held)):
            return
        self.forget()
        with local.looking():
            readings = [reading for step in held for reading in _read(step)]
            named = [(state, *state.named()) for state in states if not self._steps.is_spoiled]
            named = [each for each in named if not any(map(local.is_gone, each[1].values()))]
            if self._tape.lapse and states and not (named or self._steps.is_spoiled):
                self._recorder.not_checked(_LET_GO)
            found = ((state, self._judged.spoiled(*parts)) for state, *parts in named)
            spoiled = next(((state, bad[0][0]) for state, bad in found if bad), None)
        bad = next((reading for reading in readings if _is_bad(reading)), None)
        is_news = spoiled or (bad and not (self._steps.is_spoiled or self._has_had_a_bad_loss))
        self._has_had_a_bad_loss |= bad is not None
        try:
            if is_news and (self._tape.calls or self._tape.lapse):
                first = bad.step if bad else None
                traced = self.inquest().of_tape(self._finite_after + 1, first, bool(spoiled))
                self._traced = traced or self._traced
        finally:
            self._publish(readings, spoiled)
        if spoiled:
            self._tape.give_up("the weights had gone bad before")
        elif not self._steps.is_spoiled:
            self._pass(named, is_between_steps)
            if self._traced and (self._traced.step or 0) <= self._finite_after:
                self._skipped = self._skipped or (self._traced if bad else None)
                self._traced = None

    def _pass(self, named: list[tuple[State, Any, Any]], is_between_steps: bool) -> None:
        tape = self._tape
        for state, weights, others in named:
            for listener in checks.on_check:
                listener(checks.StateCheck(state.step, state.program.owner, weights, others))
        if named:
            self._finite_after = min(state.step for state, *_ in named)
        # Weights that are updated by hand are seen a step late, and the tape must reach that far.
        is_whole = is_between_steps and self._finite_after == self._last.step
        if tape.is_full and not tape.is_due:
            tape.give_up("its batches are too large to keep")
        elif tape.is_due and (is_whole or (is_between_steps and tape.lapse)):
            tape.restart()
        elif tape.is_due and is_between_steps:
            tape.shorten(self._finite_after + 1)

    def _publish(self, readings: list[StepReading], spoiled: tuple[State, str] | None) -> None:
        steps, recorder = self._steps, self._recorder
        for self._last in readings:
            steps.read(self._last)
        if spoiled:
            state, name = spoiled
            at = next((r for r in readings if r.step == state.step), self._last)
            steps.spoil(replace(at, step=max(state.step, 0)), name, since=self._finite_after)
        known = recorder.record.faults.get(NON_FINITE)
        traced = self._traced if spoiled else self._skipped or self._traced
        if known and traced and (spoiled or (not steps.is_spoiled and any(map(_is_bad, readings)))):
            failure = replace(traced.failure, severity=known.failure.severity)
            if failure.severity == "warning":
                failure = replace(failure, message=f"{failure.message}, and later finite again")
            elif spoiled:
                failure = replace(failure, context={"poisoned": spoiled[1], **failure.context})
            recorder.add_fault(NON_FINITE, replace(traced, failure=failure, count=known.count))

    def inquest(self) -> Any:
        from errdiag._checks.run.inside.for_jax.inquest import Inquest

        return Inquest(self._recorder, self._steps, self._tape, self._judged, self._is_tracing)

    def _near_the_step(self, count: int) -> None:
        """Check each step, from the one before: a loss may owe its NaN to that one's update."""
        step = self._recorder.plan.trace_step or 0
        if count >= step - 1 and self._judged.has_met_any():
            self._recorder.flush()
            if count == step - 1:
                self._tape.is_unlimited = True
                self._tape.restart()


def _read(held: HeldBack) -> list[StepReading]:
    """A loss without an axis for the updates of its call counts for the last of them."""
    losses: list[list[tuple[float, Batch | None]]] = [[] for _ in range(held.updates)]
    for value, batch in held.losses:
        if numbers := local.losses_of(value, held.updates):
            for own, number in zip(losses[-len(numbers) :], numbers, strict=True):
                own.append((number, batch))
    return [StepReading(held.step + at, own, held.time) for at, own in enumerate(losses)]


def _is_bad(reading: StepReading) -> bool:
    return not all(math.isfinite(loss) for loss, _ in reading.losses)


def _is_ready(held: list[HeldBack]) -> bool:
    """A process that is dying must not wait for a step that its peers will never finish."""
    values = [loss.value for step in held[-1:] for loss, _ in step.losses]
    waited = [v for v in values if isinstance(v, jax.Array) and not local.is_gone(v)]
    deadline = time.monotonic() + _DYING_SECONDS
    while not all(value.is_ready() for value in waited):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
