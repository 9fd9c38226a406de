"""Finds the step, the line, the pass and the row behind a value that has gone bad."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from errdiag._checks.run.inside.for_jax import local, replay
from errdiag._checks.run.inside.for_jax.outline import dropped_loss
from errdiag._checks.run.inside.for_jax.programs import CompiledProgram
from errdiag._checks.run.inside.for_jax.replay import Ran
from errdiag._checks.run.inside.for_jax.rows import BatchOperands, guilty_rows, places_in_variables
from errdiag._checks.run.inside.for_jax.states import Judged, named_state
from errdiag._checks.run.inside.for_jax.tape import Kept, Tape, TapedCall
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.pulse import PROGRESS
from errdiag._checks.run.records import RunFault
from errdiag._checks.steps.findings import Findings
from errdiag._checks.steps.judge import Spoiled
from errdiag._core.failure import Failure
from errdiag._core.text import duration, one_line
from errdiag._nan.numpy_events import NumPyEvents
from errdiag._nan.provenance import Origin, ReplayStopped
from errdiag._nan.sites import Site
from errdiag._nan.tracers import Tracers
from errdiag._values.objects import Leaf

#: For each of a replay's stages. The job waits meanwhile, and its other ranks with it.
SECONDS = 120.0
_SECONDS_IN_A_TRIAL = 1800.0
_OUTSIDE = "Guard the update against a division by 0, or compile it for errdiag to find its line."

Step = list[Ran]  # the calls of one
Test = Callable[[Sequence[Any]], bool]  # whether a call has the fault with these operands


class Inquest:
    def __init__(
        self, recorder: Recorder, steps: Steps, tape: Tape, judged: Judged, is_trial: bool
    ) -> None:
        self._recorder, self._steps, self._tape, self._judged = recorder, steps, tape, judged
        self._seconds = _SECONDS_IN_A_TRIAL if is_trial else SECONDS
        self._deadline = 0.0
        self._fault: RunFault | None = None  # as far as it is known

    def of_tape(self, first: int, bad_loss: int | None, is_spoiled: bool) -> RunFault | None:
        """All was well before step `first`. `bad_loss` is the first step since that had one."""
        with self._stage("line"):
            if self._tape.lapse:
                raise ReplayStopped(self._tape.lapse)
            if self._spans_processes():
                self._alone(first, bad_loss)
            else:
                self._search(first, is_spoiled)
        return self._fault

    def of_eager(
        self, call: TapedCall, operands: Sequence[Any], outputs: Sequence[Any]
    ) -> RunFault | None:
        """For the first call to give a bad loss or gradient."""
        with self._stage("line"):
            ran = Ran(call, operands, outputs)
            if call.step and (spoiled := self._spoiled_before(ran)):
                failure = _in_an_eager_update(spoiled[0].path)
                self._fault = RunFault(failure=failure, time=time.time(), step=call.step - 1)
            else:
                self._explain([ran], None)
        return self._fault

    def of_exception(
        self, call: TapedCall, operands: Sequence[Any], fault: RunFault, is_trial: bool
    ) -> RunFault:
        """A check inside compiled code may fail for one row. An error in tracing has none."""
        ran = Ran(call, operands, ())
        with local.looking():
            self._fault = self._placed(fault.failure, ran)
        is_whole = not any(local.is_gone(v) or local.spans_processes(v) for v in operands)
        if is_trial and is_whole and call.program.run:
            with self._stage("row"):
                self._narrow(ran, None, self._spoils(ran, may_raise=True))
        return self._fault

    def of_index(
        self, call: TapedCall, site: Site, highest: int, used: Sequence[int], is_bad: Test
    ) -> RunFault | None:
        """None if the bad index at `site` is masked. It comes from the `used` operands."""
        findings = Findings(self._recorder.plan.depth)
        samples = list(call.batch.indices) if call.batch else []
        found = functools.partial(RunFault, time=time.time(), step=call.step, samples=samples)
        self._deadline = time.monotonic() + self._seconds
        try:
            with replay.unnoticed():
                ran = self._played(call)
                harmful = {o.site.line: o for o in self._harmful_indices(ran) if o.site}
        except (ReplayStopped, Exception) as error:
            return found(failure=findings.suspect_index(site, highest, _why(error)))
        if site.line not in harmful:
            return None
        self._fault = found(failure=findings.harmful_index(harmful[site.line]))
        with self._stage("row"):
            failure = replace(self._fault.failure, field=_field_of(ran, used, is_bad))
            self._fault = self._placed(failure, ran._replace(outputs=()))
            self._narrow(ran, None, is_bad)
        return self._fault

    def _played(self, call: TapedCall) -> Ran:
        if call not in self._tape.calls:
            raise ReplayStopped(self._tape.lapse or "the step was not kept")
        return next(r for r in replay.played(self._tape.calls, self._check_time) if r.call is call)

    def _harmful_indices(self, ran: Ran) -> list[Origin]:
        from errdiag._checks.steps.jax_indices.disturb import Disturber, harmful_indices
        from errdiag._nan.for_jax.interpreter import Interpreter

        operands = replay.on_one_device(ran.call.program, ran.operands)

        def results_under(disturber: Disturber) -> Sequence[Any]:
            with Interpreter(disturber, self._check_time).active():
                return replay.interpreted(ran.call.program, operands)

        return harmful_indices(results_under)

    def _search(self, first: int, is_spoiled: bool) -> None:
        calls = replay.played(self._tape.calls, self._check_time)
        earlier: Step | None = None  # the last step
        healthy: Step | None = None  # the last before that, with finite results
        for number, group in itertools.groupby(calls, lambda ran: ran.call.step):
            step = list(group)
            if number + max(step[-1].call.program.outline.updates, 1) > first:
                if earlier and (spoiled := self._spoiled_before(step[0])):
                    self._explain(earlier, healthy, spoiled[0].path)
                    return
                roles = {one.role for ran in step for one, _ in self._spoiled(ran, slopes=False)}
                if ("state" if is_spoiled else "loss") in roles:
                    self._explain(step, earlier if self._is_sound(earlier) else healthy)
                    return
            healthy, earlier = earlier if self._is_sound(earlier) else healthy, step
        if earlier and not earlier[-1].call.program.outline.successors:
            self._explain(earlier, healthy)  # the update, which is not on the tape, came last
            return
        raise ReplayStopped("run again, the steps stayed finite")

    def _is_sound(self, step: Step | None) -> bool:
        losses = [r.outputs[at] for r in step or () if (at := r.call.program.loss) is not None]
        return not any(map(any, local.non_finite(losses)))

    def _spoiled_before(self, ran: Ran) -> list[Spoiled]:
        program = ran.call.program
        weights = {program.names[at]: ran.operands[at] for at in program.outline.weights}
        return [Spoiled("state", *each) for each in self._judged.spoiled(weights, {})]

    def _spoiled(self, ran: Ran, *, slopes: bool = True) -> list[tuple[Spoiled, Any]]:
        """What a call has made that is not finite, the loss first, each with its value."""
        program, outputs = ran.call.program, ran.outputs
        found = []
        if program.loss is not None and any(count := local.non_finite([outputs[program.loss]])[0]):
            found.append((Spoiled("loss", "loss", count), outputs[program.loss]))
        weights, others = named_state(program, outputs)
        if slopes and program.outline.gradients:
            gradients = program.outline.gradients.items()
            weights = {f"the gradient of {program.names[at]}": outputs[o] for at, o in gradients}
        values = weights | others
        spoiled = self._judged.spoiled(weights, others) if weights else []
        return found + [(Spoiled("state", name, count), values[name]) for name, count in spoiled]

    def _explain(self, step: Step, healthy: Step | None, weight: str = "a weight") -> None:
        ran = next((ran for ran in step if self._spoiled(ran)), None)
        if ran is None:
            self._fault = self._placed(_in_an_eager_update(weight), step[-1])
            return
        spoiled = [one for one, _ in self._spoiled(ran)]
        unlocated = Findings(0).unlocated(spoiled, ran.loss, "")
        message = unlocated.message.partition(". No line")[0]
        self._fault = self._placed(replace(unlocated, message=message, hint=None), ran)
        try:
            self._fault = self._placed(self._trace(ran), ran)
        finally:
            with self._stage("row"):
                donor = next((r for r in healthy or () if r.call.program is ran.call.program), None)
                self._narrow(ran, donor, self._spoils(ran))

    def _trace(self, ran: Ran) -> Failure:
        self._deadline = time.monotonic() + self._seconds
        program = _showing_its_loss(ran.call.program)
        operands = replay.on_one_device(program, ran.operands)
        names = program.names or [f"input {at}" for at in range(len(operands))]
        leaves = list(map(Leaf, names, operands))
        batch = ran.batch_places
        state = [leaf for at, leaf in enumerate(leaves) if at not in batch]
        events = NumPyEvents()
        tracers = Tracers(state, events, self._check_time)
        noticing = np.errstate(all="warn", under="ignore")
        with noticing, events.listening(), tracers.active([leaves[at] for at in batch]):
            outputs = replay.interpreted(program, operands)
        again = Ran(replace(ran.call, program=program), operands, outputs)
        if not (spoiled := self._spoiled(again)):
            raise ReplayStopped("run again operation by operation, the step stayed finite")
        origins = [(one, origin) for one, value in spoiled if (origin := tracers.origin(value))]
        if not origins:
            raise ReplayStopped("no operation that the replay can see made it")
        # In a call with several updates, a loss may only show what an earlier one has done.
        reached, origin = origins[0]
        if origin.through_backward or not (origin.site and origin.site.differentiated):
            reached = next(
                (o for o, _ in origins if program.outline.updates > 1 and o.role != "loss"), reached
            )
        findings = Findings(self._recorder.plan.depth)
        failure = findings.located(origin, reached, [one for one, _ in spoiled], again.loss)
        if failure.rule != "non-finite":
            failure = replace(failure, rule="non-finite", hint="Keep the index within the table.")
        if origin.source == "state":
            failure = replace(failure, hint="Look at what the start or the checkpoint puts there.")
        return failure

    def _placed(self, failure: Failure, ran: Ran) -> RunFault:
        call, context = ran.call, dict(failure.context)
        step, updates = call.step, call.program.outline.updates
        if updates > 1 and ran.outputs:
            context["steps_of_the_call"] = f"{step} to {step + updates - 1}"
            step += self._update_of(ran, is_forward=failure.phase in ("forward", "input"))
        batch = (
            self._steps.batches.holding(local.hosts(ran.operands, ran.batch_places)) or call.batch
        )
        context |= {"dataset": batch.source} if batch else {}
        samples = list(batch.indices) if batch else []
        failure = replace(failure, context=context)
        return RunFault(failure=failure, time=time.time(), step=step, samples=samples)

    def _update_of(self, ran: Ran, *, is_forward: bool) -> int:
        """Which of a call's updates went bad, as far as its losses tell."""
        updates = ran.call.program.outline.updates
        losses = ran.losses(updates)
        bad = next((at for at, value in enumerate(losses) if not math.isfinite(value)), len(losses))
        return max(bad - (not is_forward), 0) if len(losses) == updates else 0

    def _spoils(self, ran: Ran, *, may_raise: bool = False) -> Test:
        is_alone = any(map(local.spans_processes, ran.operands))

        def is_bad(operands: Sequence[Any]) -> bool:
            if is_alone:
                return bool(self._spoiled(self._unwatched(ran.call, operands)))
            with contextlib.suppress(*[Exception] * may_raise):
                outputs = replay.run(ran.call.program, operands)
                return bool(self._spoiled(Ran(ran.call, operands, outputs)))
            return True

        return is_bad

    def _narrow(self, ran: Ran, healthy: Ran | None, test: Test) -> None:
        assert self._fault
        fault, program = self._fault, ran.call.program
        rows = self._rows(ran, len(fault.samples) or None)
        if not program.outline.has_gradient or rows is None:
            return
        donor = healthy and self._rows(healthy, len(rows))
        first = ran.operands[next(iter(rows.arrays))]
        count = len(rows) * sum(p.size for p in local.pieces(first)) // first.size

        def is_bad(arrays: dict[int, Any]) -> bool:
            self._check_time()
            return test([arrays.get(at, value) for at, value in enumerate(ran.operands)])

        guilty = guilty_rows(
            rows, count, donor if donor and rows.can_take_from(donor) else None, is_bad
        )
        if not guilty:
            return
        context = {**fault.failure.context, "rows": guilty}
        samples = [fault.samples[row] for row in guilty] if len(fault.samples) == count else []
        if not (samples or fault.samples):
            places = [places_in_variables(rows, row) for row in guilty]
            context |= (
                {"found_in": [f"{n}[{at}]" for n, at in places[0].items()]} if places[0] else {}
            )
            if all(len(set(place.values())) == 1 for place in places):
                samples = [next(iter(place.values())) for place in places]
        step = fault.step
        if (updates := program.outline.updates) > 1 and rows.leading[0] == updates:
            step = ran.call.step + guilty[0] * updates // len(rows)
        self._fault = replace(
            fault,
            failure=replace(fault.failure, context=context),
            step=step,
            samples=samples or fault.samples,
            is_pinned=bool(samples),
        )

    def _rows(self, ran: Ran, size: int | None) -> BatchOperands | None:
        hosts = {at: replay.host_of(ran.operands[at]) for at in ran.batch_places}
        arrays = {at: host.data for at, host in hosts.items() if host.key_type is None}
        keys = {at for at, a in arrays.items() if a.dtype == np.uint32 and a.shape[-1:] == (2,)}
        program = ran.call.program
        outer = [length for length in (program.lanes, program.outline.updates) if length > 1]
        return BatchOperands.of({at: a for at, a in arrays.items() if at not in keys}, outer, size)

    def _spans_processes(self) -> bool:
        first = (n for call in self._tape.calls[:2] for n in call.operands if isinstance(n, Kept))
        return jax.process_count() > 1 and any(local.spans_processes(n.value()) for n in first)

    def _alone(self, first: int, bad_loss: int | None) -> None:
        """No process may enter a collective that the others do not, so no step can be repeated.

        But a batch that spoils the weights of its own step spoils those of the last copy too.
        """
        calls = [call for call in self._tape.calls if call.program.outline.has_gradient]
        states = {call.program.owner: call for call in reversed(calls)}
        last = calls[-1].step if bad_loss is None else bad_loss
        suspects = [call for call in calls if first <= call.step <= last]

        def assembled(call: TapedCall) -> Ran:
            replay.refuse_unless_repeatable(call.program)
            pairs = zip(call.operands, states[call.program.owner].operands, strict=True)
            kept = [own if isinstance(own, Kept) else copied for own, copied in pairs]
            operands = [each.value() for each in kept]
            weights = (operands[at] for at in call.program.outline.weights)
            if call.program.lanes == 1 and not all(w.is_fully_replicated for w in weights):
                raise ReplayStopped("the weights are spread over several processes")
            return Ran(call, operands, self._unwatched(call, operands).outputs)

        earlier = [call for call in calls if call.step < first][-1:]
        healthy = [assembled(call) for call in earlier]
        if any(map(self._spoiled, healthy)):
            raise ReplayStopped("with this process's rows alone, a sound step goes bad too")
        for call in reversed(suspects):
            if self._spoiled(ran := assembled(call)):
                self._explain([ran], healthy)
                return

    def _unwatched(self, call: TapedCall, operands: Sequence[Any]) -> Ran:
        """The call on one device, operation by operation."""
        from errdiag._nan.for_jax.interpreter import Interpreter, Observer

        arrays = replay.on_one_device(call.program, operands)
        with Interpreter(Observer(), self._check_time).active():
            return Ran(call, arrays, replay.interpreted(call.program, arrays))

    def _check_time(self) -> None:
        self._recorder.pulse.slots[PROGRESS] += 1
        if time.monotonic() > self._deadline:
            raise ReplayStopped(f"the replay did not finish within {duration(self._seconds)}")

    @contextlib.contextmanager
    def _stage(self, sought: str) -> Iterator[None]:
        """Whatever stops it, the job goes on, and what has been found stands."""
        self._deadline = time.monotonic() + self._seconds
        try:
            with replay.unnoticed():
                yield
        except (ReplayStopped, Exception) as error:
            self._recorder.not_checked(f"The {sought} that made the step go bad: {_why(error)}.")


def _field_of(ran: Ran, used: Sequence[int], is_bad: Test) -> str | None:
    """The first of the batch's arrays that takes the bad index away if it is 0."""
    for at in sorted(set(ran.batch_places).intersection(used)):
        operands = list(ran.operands)
        operands[at] = jax.numpy.zeros_like(operands[at])
        if not is_bad(operands):
            return ran.call.program.names[at]
    return None


def _why(error: BaseException) -> str:
    reason = f"{one_line(str(error)):.200}"
    if isinstance(error, ReplayStopped):
        return reason
    return f"the replay failed with {type(error).__name__}: {reason}"


def _in_an_eager_update(weight: str) -> Failure:
    message = f"the loss and the gradients were finite, but the update spoiled {weight}"
    return Failure("non-finite", message, category="compute", phase="update", hint=_OUTSIDE)


def _showing_its_loss(program: CompiledProgram) -> CompiledProgram:
    """Only the loss tells a fault of the forward pass from one of a slope, and `grad` drops it."""
    closed = program.jaxpr
    if program.loss is not None or closed is None or (loss := dropped_loss(closed.jaxpr)) is None:
        return program
    jaxpr = closed.jaxpr.replace(outvars=[*closed.jaxpr.outvars, loss])
    return replace(program, jaxpr=closed.replace(jaxpr=jaxpr), loss=len(closed.jaxpr.outvars))
