"""Makes steps of a JAX job's calls, and checks them now and then, with no wait in between."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from errdiag._checks.run.inside.batches import Batch
from errdiag._checks.run.inside.for_jax import checks, local
from errdiag._checks.run.inside.for_jax.indices import Indices
from errdiag._checks.run.inside.for_jax.programs import CompiledProgram
from errdiag._checks.run.inside.for_jax.tape import Tape, TapedCall
from errdiag._checks.run.inside.for_jax.verdicts import HeldBack, State, StateChecks
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.pulse import BACKWARDS, PROGRESS
from errdiag._checks.run.records import RunFault
from errdiag._core.failure import Failure

_MOST_GRADIENTS = 2000  # in one step


@dataclass
class _Unapplied:
    """Gradients that no update has been seen for."""

    program: CompiledProgram
    weight: Callable[[], Any]  # a weak reference to the first of those that they are for
    losses: list[tuple[Any, Batch | None]] = field(default_factory=list)


class JaxSteps:
    """A step is an update of weights: in the call that takes the gradient, or the first after it.

    A script that updates by hand shows it only by giving the next gradient other weights.
    """

    def __init__(self, recorder: Recorder, steps: Steps) -> None:
        self._recorder, self._steps = recorder, steps
        self.hooks = recorder.hooks("The steps of JAX and their losses")
        self._of_indices = recorder.hooks("Indices out of range").guarded(self._look)
        self._begin()
        recorder.on_fork.append(self._begin)
        recorder.on_flush.append(self.hooks.guarded(self._flush))

    def _begin(self) -> None:
        self._tape = Tape()
        self._verdicts = StateChecks(self._recorder, self._steps, self._tape)
        self._indices = Indices(self._recorder, self._verdicts.inquest)
        self._lock = threading.RLock()
        self._looker: int | None = None  # the thread that is running JAX for us
        self._under_way: dict[TapedCall, Sequence[Any]] = {}  # with their operands
        self._failed: tuple[int, TapedCall, list[Callable[[], Any]]] | None = (
            None  # by the error's id
        )
        self._unapplied: _Unapplied | None = None
        self._has_seen_updates = self._updates_by_hand = False
        self._gradients = 0  # since the last step

    @property
    def awaits_update(self) -> bool:
        return self._unapplied is not None

    def is_busy(self) -> bool:
        """Whether a call is one of ours."""
        return self._looker is not None and self._looker == threading.get_ident()

    def tick(self) -> None:
        """Note progress, but do not start the clocks."""
        slots = self._recorder.pulse.slots
        if slots[PROGRESS]:
            slots[PROGRESS] += 1

    def unseen(self, what: str) -> None:
        self._recorder.not_checked(f"Any steps in {what}.")

    def before(self, program: CompiledProgram, operands: Sequence[Any]) -> TapedCall | None:
        """None if the call is no part of a step."""
        outline, steps, batch = program.outline, self._steps, None
        with self._lock:
            for listener in checks.on_gradient if outline.has_gradient else ():
                listener(outline, operands)
            if outline.updates or outline.weights:
                self._look(self._verdicts.meet, program, operands)
                if not outline.updates:
                    self._before_gradient(program, operands)
                steps.begin_update()
                self._recorder.pulse.slots[BACKWARDS] += 1
                batch = self._batch_of(program, operands)
            elif not self._is_the_update(program, operands):
                return None
            if self._tape.is_full and not self._gradients:
                self._recorder.flush()
            call = TapedCall(program, steps.count, batch)
            if program.jaxpr is not None and not steps.is_spoiled:
                self._tape.begin(call, operands)
            self._under_way[call], self._failed = operands, None
            self._of_indices(self._indices.hold, call, operands)
            return call

    def correct(self, call: TapedCall, program: CompiledProgram, operands: Sequence[Any]) -> None:
        """JAX has compiled the function anew for a call that had begun."""
        with self._lock:
            call.program = program
            self._of_indices(self._indices.hold, call, operands)

    def _batch_of(self, program: CompiledProgram, operands: Sequence[Any]) -> Batch | None:
        """The first use of a loader shows how far it reads ahead, also onto the devices."""
        batches, source = self._steps.batches, self._steps.batches.source
        if source and source.used < 0 and source.delivered > 1:
            with local.looking():
                first = batches.holding(local.hosts(operands, program.batch_places(operands)))
            if first:
                source.lags.append(source.delivered - 1 - first.number)
                source.newest_at_first_use = -1
        return batches.use(may_be_replayed=True)

    def _before_gradient(self, program: CompiledProgram, operands: Sequence[Any]) -> None:
        weights, earlier = [operands[at] for at in program.outline.weights], self._unapplied
        is_again = earlier and earlier.program.owner == program.owner
        if earlier and is_again and earlier.weight() is not weights[0]:
            if not self._has_seen_updates:
                self._updates_by_hand |= self._steps.count == 0 and self._gradients == 1
                self._complete(1)
            self._unapplied = None
        if not self._has_seen_updates:
            names = [program.names[at] for at in program.outline.weights]
            self._hold(program, self._steps.count - 1, dict(zip(names, weights, strict=True)))
        losses = self._unapplied.losses[-_MOST_GRADIENTS:] if self._unapplied else []
        self._unapplied = _Unapplied(program, weakref.ref(weights[0]), losses)

    def _is_the_update(self, program: CompiledProgram, operands: Sequence[Any]) -> bool:
        weight = self._unapplied and self._unapplied.weight()
        return any(operands[at] is weight for at in program.outline.mixed)

    def abandon(self, call: TapedCall, error: BaseException | None = None) -> None:
        """The call has raised, or was none of a step."""
        operands = self._under_way.pop(call, ())
        self._indices.drop(call)
        if isinstance(error, Exception):
            self._failed = id(error), call, list(map(_weakly, operands))

    def explain(
        self, describe: Callable[[BaseException], Failure], chain: list[BaseException]
    ) -> RunFault | None:
        """The fault of the step that this process is dying of, if it is."""
        if not self._failed or self._failed[0] not in map(id, chain):
            return None
        _, call, references = self._failed
        fault = RunFault(failure=describe(chain[0]), time=time.time())
        operands = [reference() for reference in references]
        found: RunFault | None = self._look(self._verdicts.examine_exception, call, operands, fault)
        return found

    def examine_now(self, call: TapedCall, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """For the user's own Python, which can only be run again before its variables change."""
        self._look(self._verdicts.examine_eager, call, operands, outputs)

    def after(self, call: TapedCall, outputs: Sequence[Any]) -> None:
        program, outline = call.program, call.program.outline
        with self._lock:
            loss = program.loss_of(self._under_way.pop(call), outputs)
            if call.operands:
                self._tape.end(call, outputs)
            losses = [(loss, call.batch)] if loss else []
            if outline.has_gradient and not outline.updates:
                self._after_gradient(losses)
                return
            if self._unapplied and not outline.updates:
                losses = self._unapplied.losses
            self._has_seen_updates = True
            self._verdicts.hold(self._state_after(call, outputs))
            self._complete(outline.updates or 1, losses)

    def _after_gradient(self, losses: list[tuple[Any, Batch | None]]) -> None:
        self._gradients += 1
        if self._gradients > _MOST_GRADIENTS and not self._tape.lapse:
            self._tape.give_up("too many gradients were taken between two updates")
        if self._unapplied:
            self._unapplied.losses += losses
            if self._updates_by_hand and not self._has_seen_updates:
                self._complete(1)

    def applied(self, weights: Sequence[Any]) -> None:
        """An update outside any compiled function has made these weights."""
        with self._lock:
            if unapplied := self._unapplied:
                program, self._has_seen_updates = unapplied.program, True
                names = [program.names[at] for at in program.outline.weights]
                if len(names) != len(weights):
                    names = [f"weights[{at}]" for at in range(len(weights))]
                self._hold(program, self._steps.count, dict(zip(names, weights, strict=True)))
                self._complete(1)

    def _state_after(self, call: TapedCall, outputs: Sequence[Any]) -> State:
        program = call.program
        step = call.step + (program.outline.updates or 1) - 1
        return State(program, step, list(outputs), is_weak=bool(self._tape.lapse))

    def _hold(self, program: CompiledProgram, step: int, weights: dict[str, Any]) -> None:
        is_weak = bool(self._tape.lapse)
        self._verdicts.hold(State(program, step, list(weights.values()), is_weak, list(weights)))

    def _complete(self, updates: int, losses: list[tuple[Any, Batch | None]] | None = None) -> None:
        if self._unapplied:
            losses = self._unapplied.losses if losses is None else losses
            self._tape.release(self._unapplied.program.owner)
        self._unapplied, self._gradients = None, 0
        self._verdicts.held.append(HeldBack(self._steps.count, updates, time.time(), losses or []))
        for _ in range(updates):
            self._steps.complete()

    def _flush(self) -> None:
        # A save in the background must not look at arrays that a step is donating.
        if self.is_busy() or not self._lock.acquire(timeout=1):
            return
        try:
            if not self._under_way:
                self._of_indices(self._indices.check)
                self._look(self._verdicts.check, is_between_steps=not self._gradients)
        finally:
            self._lock.release()

    def _look(self, look: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._looker = threading.get_ident()
        try:
            return look(*arguments, **options)
        except jax.errors.JaxRuntimeError:  # the script gets the error when it looks itself
            self._verdicts.forget()
            return None
        finally:
            self._looker = None


def _weakly(value: Any) -> Callable[[], Any]:
    """A script may catch the error, and needs its memory back. A batch on the host is kept."""
    return weakref.ref(value) if isinstance(value, jax.Array) else lambda: value
