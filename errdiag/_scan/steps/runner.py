"""Runs one train step at a time, as written, and looks closer only at one that went wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from errdiag._config import Config
from errdiag._failure import Failure, Location
from errdiag._scan.import_hooks import when_imported
from errdiag._scan.steps import raised
from errdiag._scan.steps.arrays import kind_of, to_float
from errdiag._scan.steps.compile_clock import seconds_compiling
from errdiag._scan.steps.contract import StepOutcome, Watchdog
from errdiag._scan.steps.findings import Findings
from errdiag._scan.steps.judge import Judge, Key, Spoiled, by_key
from errdiag._scan.steps.numpy_events import NumPyEvents
from errdiag._scan.steps.provenance import ReplayStopped
from errdiag._scan.steps.recompiles import Recompiles
from errdiag._scan.steps.replay import Replay
from errdiag._scan.steps.results import find_loss, metrics_of, split_result, takes_a_state
from errdiag._scan.steps.roots import user_function
from errdiag._scan.steps.timeline import Timeline
from errdiag._stacks import display_path
from errdiag.errors import ConfigError

if TYPE_CHECKING:
    from errdiag._scan.steps.jax_watch import JaxWatch, Suspicion

# Indices that are masked on purpose recur in every step, and clearing them takes two replays.
MOST_CLEARINGS = 16
_SECONDS_OF_CLEARING = 10.0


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
        self._replay_seconds = config.scan.replay_timeout
        self._depth = config.error_handling.exception_location_traceback_depth
        self._findings = Findings(self._depth)
        self._caveats: dict[str, str] = {}
        self._recompiles = Recompiles()
        self._events = NumPyEvents()
        self._cleared: Counter[Suspicion] = Counter()
        self._seconds_clearing = 0.0
        self._watch: JaxWatch | None = None
        when_imported("jax", self._start_watching)
        state = init() if init and self._has_state else None
        self._timeline = Timeline(step, state, vars(module).get("dataset"), self._advance)
        self._judge = Judge(config.scan.exempt.get("non-finite", []), self._timeline.leaves())

    def run(self, index: int, batch: object) -> StepOutcome:
        """The state of a failed step is left for a debugger to see, until the next one starts."""
        with self._untimed():
            self._timeline.begin(index, batch)
        outcome = StepOutcome()
        results = self._attempt(batch, outcome)
        if results is None:
            return outcome
        spoiled = self._judge.spoiled(results)
        del results  # a replay needs the device's memory
        errors = self._explain(spoiled, outcome.loss) if spoiled else []
        if not errors and self._watch:
            errors = self._check_indices(self._watch.suspicions())
        outcome.failures += errors
        if not any(failure.severity != "warning" for failure in errors):
            with self._untimed():
                self._timeline.accept(outcome.seconds)
            self._judge.accept()
            self._events.passed()
        return outcome

    def caveats(self) -> list[str]:
        return [*self._caveats.values(), *self._timeline.caveats]

    def _attempt(self, batch: object, outcome: StepOutcome) -> dict[Key, object] | None:
        """The step's results, or None if it raised."""
        started, compiling = time.perf_counter(), seconds_compiling()
        watching = self._watch.watching() if self._watch else contextlib.nullcontext()
        results = None
        try:
            with self._events.listening(), watching:
                returned = call_step(self._step, *self._arguments(self._timeline.state, batch))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            outcome.exception = error
        else:
            results = self._take(returned)
            outcome.exception = _wait_for(results)
        outcome.compile_seconds = seconds_compiling() - compiling
        outcome.seconds = max(time.perf_counter() - started - outcome.compile_seconds, 0.0)
        outcome.failures += self._recompiles.end_step()
        if outcome.exception is not None or results is None:
            self._describe_exception(outcome)
            return None
        loss = next((value for (role, _), value in results.items() if role == "loss"), None)
        outcome.loss = None if loss is None else to_float(loss)
        if loss is None:
            self._note_missing_loss(results)
        return results

    def _arguments(self, state: Any, batch: Any) -> tuple[Any, ...]:
        return (state, batch) if self._has_state else (batch,)

    def _take(self, returned: Any) -> dict[Key, object]:
        if self._has_state:
            self._timeline.state, returned = split_result(returned, self._timeline.state)
        metrics = metrics_of(returned)
        return by_key(find_loss(metrics), metrics, self._timeline.leaves())

    def _advance(self, state: Any, batch: Any) -> Any:
        """Repeat a step that passed."""
        with NumPyEvents().listening():
            returned = call_step(self._step, *self._arguments(state, batch))
        return returned[0] if self._has_state else None

    def _rerun(self, batch: Any) -> dict[Key, object]:
        with NumPyEvents().listening():
            return self._take(call_step(self._step, *self._arguments(self._timeline.state, batch)))

    def _describe_exception(self, outcome: StepOutcome) -> None:
        error = outcome.exception
        assert error is not None
        failure = raised.describe_error(error, self._depth, _definition(self._step))
        outcome.poisoned = raised.poisons_the_process(failure)
        is_for_a_nan = failure.severity == "error" or raised.mentions_non_finite(failure)
        if is_for_a_nan and not outcome.poisoned:
            with contextlib.suppress(ReplayStopped), self._replaying(failure) as replay:
                if origin := replay.origin_behind(type(error)):
                    failure = dataclasses.replace(failure, context=self._findings.birth(origin))
        outcome.failures.append(failure)

    def _explain(self, spoiled: list[Spoiled], loss: float | None) -> list[Failure]:
        """No failure if all that is new proves to be deliberate."""
        known = self._findings.unlocated(spoiled, loss, "the replay was cut short")
        try:
            with self._replaying(known) as replay:
                origins = replay.origins([one.key for one in spoiled])
        except ReplayStopped as stop:
            return [self._findings.unlocated(spoiled, loss, str(stop))]
        spoiled = [
            one
            for one in spoiled
            if not (one.key in origins and self._judge.excuse(one, origins[one.key]))
        ]
        for one in spoiled:
            if one.key in origins:
                return [self._findings.located(origins[one.key], one, spoiled, loss)]
        reason = "no operation that the replay can see made it"
        return [self._findings.unlocated(spoiled, loss, reason)] if spoiled else []

    def _check_indices(self, suspicions: list[Suspicion]) -> list[Failure]:
        if not (suspicions := [one for one in suspicions if not self._is_known_harmless(one)]):
            return []
        first = max(suspicions, key=lambda one: one.above)
        known = self._findings.suspect_index(first.site, first.above, "the replay was cut short")
        started, compiling = time.perf_counter(), seconds_compiling()
        try:
            with self._replaying(known) as replay:
                harmful = replay.harmful_indices()
        except ReplayStopped as stop:
            return [self._findings.suspect_index(first.site, first.above, str(stop))]
        if not harmful:
            self._cleared.update(suspicions)
            compiled = seconds_compiling() - compiling
            self._seconds_clearing += time.perf_counter() - started - compiled
        return list(map(self._findings.harmful_index, harmful))

    def _is_known_harmless(self, suspicion: Suspicion) -> bool:
        times = self._cleared[suspicion]
        if times < (MOST_CLEARINGS if self._seconds_clearing < _SECONDS_OF_CLEARING else 1):
            return False
        if line := suspicion.site.line:
            where = f"{display_path(line[0])}:{line[1]}"
            self._caveats[f"masked {where}"] = (
                f"Whether the indices out of range at {where} are masked in every step: they "
                "were in the first steps that had them, and only other values were tested again."
            )
        return True

    @contextlib.contextmanager
    def _replaying(self, known: Failure) -> Iterator[Replay]:
        if not self._replay_seconds:
            raise ReplayStopped("the replay is turned off (--replay-timeout 0)")
        seconds = self._replay_seconds + 2 * self._timeline.backlog_seconds
        surroundings = self._timeline.surroundings()
        with self._watchdog.investigating(known, seconds):
            try:
                yield Replay(self._timeline, self._rerun, self._events, self._replay_seconds)
            finally:
                surroundings.restore()

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        """Copying a large state, or catching up from the copy, is not the step's own time."""
        self._watchdog.pause()
        try:
            yield
        finally:
            self._watchdog.resume()

    def _note_missing_loss(self, results: dict[Key, object]) -> None:
        if not results:
            raise ConfigError(
                "the step returned no number, and no model was found that it trains",
                hint="Return the loss, or a dict of metrics that holds it.",
            )
        self._caveats["loss"] = "The loss: the step did not return one."

    def _start_watching(self, _: ModuleType) -> None:
        try:
            from errdiag._scan.steps.jax_watch import JaxWatch

            self._watch = JaxWatch(self._recompiles, self._caveats)
        except Exception as error:
            self._caveats["jax"] = (
                "Indices out of range, and recompilation: errdiag cannot watch this release of "
                f"JAX ({type(error).__name__}: {error})."
            )


def call_step(step: Callable[..., Any], *arguments: Any) -> Any:
    """Stacks are cut at this function's frame, which is known by its name."""
    return step(*arguments)


def _wait_for(results: dict[Key, object]) -> Exception | None:
    """Devices work behind Python's back, and an error of theirs must not hit the next step."""
    try:
        for value in results.values():
            if kind_of(value) == "jax" and not value.is_deleted():  # type: ignore[attr-defined]
                value.block_until_ready()  # type: ignore[attr-defined]
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        return error
    return None


def _definition(step: Any) -> Location | None:
    function = user_function(step)
    code = function.__code__ if function else None
    return Location(code.co_filename, code.co_firstlineno, code.co_name) if code else None
