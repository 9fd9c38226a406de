"""Runs one train step at a time, as written, and looks closer only at one that went wrong."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from errdiag._checks.steps.device_faults import poisons_the_process
from errdiag._checks.steps.gauges import StepGauges
from errdiag._checks.steps.history import StepRecord
from errdiag._checks.steps.investigator import Investigator
from errdiag._checks.steps.judge import Judge, Key, Spoiled, by_key
from errdiag._checks.steps.learning import StepLearning
from errdiag._checks.steps.recompiles import Recompiles
from errdiag._checks.steps.replay import spoiled_variables
from errdiag._checks.steps.results import find_loss, metrics_of, split_result, takes_a_state
from errdiag._checks.steps.rollback.roots import definition_of
from errdiag._checks.steps.rollback.timeline import Timeline
from errdiag._checks.steps.step_warnings import StepWarnings
from errdiag._core.failure import Failure
from errdiag._diagnose.capture import failure_from_exception
from errdiag._diagnose.classify import is_break_request, mentions_non_finite
from errdiag._diagnose.stacks import choose_locations, has_user_frame
from errdiag._nan.numpy_events import NumPyEvents, is_numpy_notice
from errdiag._probes.compile_clock import seconds_compiling
from errdiag._probes.import_hooks import when_imported
from errdiag._probes.watchdog import Watchdog, untimed
from errdiag._settings import Config
from errdiag._values.arrays import kind_of, to_float
from errdiag.errors import ConfigError

if TYPE_CHECKING:
    from errdiag._checks.steps.jax_indices.watch import JaxWatch


@dataclass
class StepOutcome:
    """One step's result. An error among `failures` means that its state was rolled back."""

    record: StepRecord
    failures: list[Failure] = field(default_factory=list)
    exception: BaseException | None = None  # what the step raised; it stays in the worker
    poisoned: bool = False  # this process cannot run another step, and must be replaced


class StepRunner:
    def __init__(
        self,
        step: Callable[..., Any],
        init: Callable[[], Any] | None,
        module: ModuleType,
        config: Config,
        watchdog: Watchdog,
    ) -> None:
        self._has_state = takes_a_state(step, init, named=config.scan.init is not None)
        self._step, self._watchdog = step, watchdog
        self.step_at = definition_of(step)
        self._depth = config.error_handling.exception_location_traceback_depth
        self._caveats: dict[str, str] = {}
        self._recompiles = Recompiles()
        self._events = NumPyEvents()
        self._stepping: set[int] = set()  # has the step's thread while it runs, and is no replay
        self._warnings = StepWarnings(self._depth, self._stepping)
        self._watch: JaxWatch | None = None
        when_imported("jax", self._start_watching)
        state = init() if init and self._has_state else None
        self._timeline = Timeline(step, state, vars(module).get("dataset"), self._advance)
        self._judge = Judge(config.scan.exempt.get("non-finite", []), self._timeline.leaves())
        self._loose_nans = {
            leaf.path.partition("[")[0]
            for leaf in self._timeline.loose
            if np.isnan(leaf.value).any()
        }
        self._gauges = StepGauges(self._timeline.holders)
        self._investigator = Investigator(
            self._timeline, self._rerun, self._events, config, watchdog
        )
        self._learning = StepLearning(
            self.step_at, self._timeline.variables, self._depth, self._stepping, self._caveats
        )
        self._learning.begin(self._timeline.holders(), self._timeline.leaves())

    def run(self, index: int, batch: object) -> StepOutcome:
        """The state of a failed step is left for a debugger to see, until the next one starts."""
        outcome = StepOutcome(StepRecord(index))
        with self._warnings.silenced():
            with untimed(self._watchdog):  # copying the state is not the step's own time
                self._timeline.begin(index, batch)
            self._learning.before_step(index)
            errors = self._examine(batch, outcome)
            with untimed(self._watchdog):
                self._conclude(errors, outcome)
        issued = self._warnings.take()
        if any(error.rule == "non-finite" for error in errors):  # which NumPy's own only repeat
            issued = [one for one in issued if not is_numpy_notice(one.message)]
        outcome.failures += [*map(self._learning.explained, errors), *issued]
        outcome.failures += self._watch.take_broadcasts() if self._watch else []
        outcome.record.verdicts = dict(self._learning.verdicts.standing)
        return outcome

    def caveats(self) -> list[str]:
        return [
            *self._caveats.values(),
            *self._investigator.caveats.values(),
            *self._timeline.caveats(),
            *self._judge.caveats(),
        ]

    def _examine(self, batch: object, outcome: StepOutcome) -> list[Failure]:
        results = self._attempt(batch, outcome)
        if results is None:
            return []
        spoiled = self._judge.spoiled(results)
        del results  # a replay needs the device's memory
        if not spoiled:
            self._note_loose_nans()
        elif errors := self._investigator.non_finite(spoiled, outcome.record.loss, self._judge):
            if self._investigator.has_lost_the_state:
                self._give_up_the_state(outcome)
            return errors
        return self._investigator.indices(self._watch.suspicions()) if self._watch else []

    def _conclude(self, errors: list[Failure], outcome: StepOutcome) -> None:
        """Keep the state of a step that passed."""
        if outcome.poisoned:
            return
        has_failed = outcome.exception is not None or any(e.severity != "warning" for e in errors)
        changed = self._timeline.large.changed(now=has_failed)
        spoiled = [
            Spoiled("state", leaf.path, count)
            for leaf, count in changed
            if count and not self._judge.is_exempt(leaf.path)
        ]
        if spoiled and not has_failed:
            errors.append(self._investigator.in_large_arrays(spoiled, outcome.record.loss))
        if spoiled or (changed and has_failed):
            self._give_up_the_state(outcome)
        elif not has_failed:
            self._timeline.accept(outcome.record.seconds)
            self._judge.accept()
            self._events.passed()
            if changed:
                self._timeline.take_in_large_arrays()
                self._judge.start_from(self._timeline.leaves())
            self._learning.after_passing(outcome.record.loss, self._timeline.leaves)

    def _give_up_the_state(self, outcome: StepOutcome) -> None:
        """Only a new process can keep the steps that follow from being blamed for it."""
        outcome.poisoned = True
        self._caveats["lost"] = (
            "Training on from the last good state: a failed step changed something that errdiag "
            "could not set back, so the scan started afresh."
        )

    def _note_loose_nans(self) -> None:
        """A log or a running total may be NaN without harm, and is no result."""
        for path, value in self._timeline.loose:
            has_nan = math.isnan(value) if type(value) is float else np.isnan(value).any()
            name = path.partition("[")[0]
            if has_nan and name not in self._loose_nans and not self._judge.is_exempt(path):
                self._loose_nans.add(name)
                self._caveats[f"NaN {name}"] = (
                    f"The NaN in {path}: a variable that holds no array is taken for a log or a "
                    "counter. If the step trains it, return it from init_state()."
                )

    def _attempt(self, batch: object, outcome: StepOutcome) -> dict[Key, object] | None:
        """The step's results, or None if it raised."""
        started, compiling = time.perf_counter(), seconds_compiling()
        results = None
        try:
            returned = self._observed_step(batch)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            outcome.exception = error
        else:
            results = self._take(returned)
            outcome.exception = _wait_for(results)
        outcome.record.compile_seconds = compiled = seconds_compiling() - compiling
        outcome.record.seconds = max(time.perf_counter() - started - compiled, 0.0)
        outcome.failures += self._recompiles.end_step()
        if outcome.exception is not None or results is None:
            self._describe_exception(outcome, batch)
            return None
        loss = next((value for (role, _), value in results.items() if role == "loss"), None)
        outcome.record.loss = None if loss is None else to_float(loss)
        outcome.record.gauges = self._gauges.read(outcome.record.index, results)
        self._note_what_is_missing(results)
        return results

    def _observed_step(self, batch: object) -> Any:
        if self._watch:
            self._watch.pending.clear()
        self._stepping.add(threading.get_ident())
        try:
            with self._events.listening():
                return self.call_step(self._timeline.state, batch)
        finally:
            self._stepping.clear()

    def call_step(self, state: Any, batch: Any) -> Any:
        """Stacks are cut at this function's frame, which is known by its name."""
        return self._step(state, batch) if self._has_state else self._step(batch)

    def _take(self, returned: Any) -> dict[Key, object]:
        if self._has_state:
            self._timeline.state, returned = split_result(returned, self._timeline.state)
        metrics = metrics_of(returned)
        return by_key(find_loss(metrics), metrics, self._timeline.leaves())

    def _advance(self, state: Any, batch: Any) -> Any:
        """Repeat a step that passed."""
        with NumPyEvents().listening():
            returned = self.call_step(state, batch)
        return returned[0] if self._has_state else None

    def _rerun(self, batch: Any) -> dict[Key, object]:
        with NumPyEvents().listening():
            return self._take(self.call_step(self._timeline.state, batch))

    def _describe_exception(self, outcome: StepOutcome, batch: object) -> None:
        error = outcome.exception
        assert error is not None
        failure = self._describe(error)
        if not poisons_the_process(failure) and (pending := _wait_for({})):
            # On a poisoned device, a library fails in words of its own.
            error = outcome.exception = pending
            failure = self._describe(error)
        outcome.poisoned = poisons_the_process(failure)
        is_for_a_nan = failure.severity == "error" or mentions_non_finite(failure)
        if is_for_a_nan and not outcome.poisoned:
            failure = self._investigator.with_origin(failure, type(error))
        elif failure.rule == "exception" and not outcome.poisoned:
            failure = self._investigator.explained(failure, error, batch)
        outcome.failures.append(failure)

    def _describe(self, error: BaseException) -> Failure:
        """A device reports its errors late, outside the user's frames: the step then stands in."""
        rule = "break-request" if is_break_request(error) else "exception"
        failure = failure_from_exception(error, self._depth, rule)
        if self.step_at and not has_user_frame(failure.locations):
            failure = replace(failure, locations=choose_locations([self.step_at], 1))
        if rule == "break-request" and (
            mentions_non_finite(failure)
            or (not poisons_the_process(failure) and spoiled_variables(error, only_the_loss=True))
        ):
            hint = "The run stopped because of a NaN or an infinity, and would in training too."
            return replace(failure, severity="error", hint=hint)
        return failure

    def _note_what_is_missing(self, results: dict[Key, object]) -> None:
        roles = {role for role, _ in results}
        if not roles:
            raise ConfigError(
                "the step returned no number, and no model was found that it trains",
                hint="Return the loss, or a dict of metrics that holds it.",
            )
        if "loss" not in roles:
            self._caveats["loss"] = "The loss: a step did not return one."
        if "state" not in roles:
            self._caveats["state"] = (
                "The model's weights: no array was found in the state, or in a variable that the "
                "step names."
            )

    def _start_watching(self, _: ModuleType) -> None:
        try:
            from errdiag._checks.steps.jax_indices.watch import JaxWatch

            self._watch = JaxWatch(self._recompiles, self._caveats, self._stepping, self._depth)
        except Exception as error:
            self._caveats["jax"] = (
                "Indices out of range, and recompilation: errdiag cannot watch this release of "
                f"JAX ({type(error).__name__}: {error})."
            )


def _wait_for(results: dict[Key, object]) -> Exception | None:
    """Devices work behind Python's back, and an error of theirs must not hit the next step."""
    try:
        arrays: list[Any] = [value for value in results.values() if kind_of(value) == "jax"]
        for array in arrays:
            if not array.is_deleted():
                array.block_until_ready()
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        return error
    return None
