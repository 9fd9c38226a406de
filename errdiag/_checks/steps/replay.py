"""Runs a failed step again under observation, to learn what its results alone cannot tell."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from errdiag._checks.steps.judge import Key
from errdiag._checks.steps.results import is_named_loss
from errdiag._checks.steps.rollback.timeline import Timeline
from errdiag._core.text import duration, one_line
from errdiag._diagnose.capture import message_of
from errdiag._diagnose.stacks import is_user_file
from errdiag._nan.numpy_events import NumPyEvents
from errdiag._nan.provenance import Origin, ReplayStopped
from errdiag._nan.suspects import Suspect
from errdiag._nan.tracers import Tracers
from errdiag._values.arrays import kind_of, size_of
from errdiag._values.non_finite import count_non_finite
from errdiag._values.objects import Leaf, leaves_of

Found = TypeVar("Found")
Run = Callable[[Any], dict[Key, object]]  # one step on a batch, from the timeline's state

_SHARE_OF_THE_LIMIT = 0.9  # past the limit itself, the scan kills this process


class ReplayTimedOut(ReplayStopped):
    pass


class Replay:
    """Its methods raise `ReplayStopped` with the reason if they cannot get an answer."""

    def __init__(self, timeline: Timeline, run: Run, events: NumPyEvents, seconds: float) -> None:
        self._timeline, self._run, self._events = timeline, run, events
        self._seconds = seconds
        self._deadline: float | None = None

    def origins(self, keys: Sequence[Key]) -> dict[Key, Origin]:
        """Where the non-finite values in these results come from, as far as that was found."""
        with self._failing_cleanly():
            found = self._trace([(None, self._timeline.rewind())], keys)
            if any(o.source == "state" and o.name.endswith(".grad") for o in found.values()):
                # An earlier step left it in an accumulating gradient.
                found |= self._trace(self._timeline.rewind_to_copy(), keys)
        return found

    def origin_behind(self, error_type: type[BaseException]) -> Origin | None:
        """For a step that raises on seeing a NaN: where the one among its variables comes from."""

        def find(tracers: Tracers, error: BaseException) -> Origin | None:
            return next(filter(None, map(tracers.origin, spoiled_variables(error))), None)

        return self._at_the_error(error_type, find)

    def suspect_behind(self, error_type: type[BaseException]) -> Suspect | None:
        """For a step of PyTorch that raises: the rows of its batch that make it."""

        def find(tracers: Tracers, error: BaseException) -> Suspect | None:
            return tracers.torch.culprits.behind(error) if tracers.torch else None

        return self._at_the_error(error_type, find)

    def _at_the_error(
        self, error_type: type[BaseException], find: Callable[[Tracers, BaseException], Found]
    ) -> Found | None:
        with self._failing_cleanly():
            batch = self._timeline.rewind()
            tracers = self._tracers()
            try:
                with tracers.active(self._inputs_of(batch)):
                    self._run(batch)
            except error_type as error:
                return find(tracers, error)
        return None

    def harmful_indices(self) -> list[Origin]:
        """The lookups out of range whose values reach a result of the step."""
        from errdiag._checks.steps.jax_indices.disturb import Disturber, harmful_indices
        from errdiag._nan.for_jax.interpreter import Interpreter

        def results_under(disturber: Disturber) -> list[object]:
            """The arrays and the loss: another Python number may be a time."""
            batch = self._timeline.rewind()
            with Interpreter(disturber, self._check_time).active():
                results = self._run(batch)
            return [v for (role, _), v in results.items() if role == "loss" or kind_of(v)]

        with self._failing_cleanly():
            return harmful_indices(results_under)

    def _trace(
        self, steps: Iterable[tuple[int | None, Any]], keys: Sequence[Key]
    ) -> dict[Key, Origin]:
        tracers = self._tracers()
        results: dict[Key, object] = {}
        for index, batch in steps:
            with tracers.active(self._inputs_of(batch), index):
                results = self._run(batch)
        values = {key: results[key] for key in keys if key in results}
        if not any(map(any, count_non_finite(list(values.values())))):
            raise ReplayStopped(
                "run again operation by operation, the step stayed finite. Compiled code may "
                "round differently, or the step may depend on something outside its state"
            )
        return {key: origin for key, value in values.items() if (origin := tracers.origin(value))}

    def _tracers(self) -> Tracers:
        state = self._timeline.leaves() + self._timeline.gradients()
        return Tracers(state, self._events, self._check_time)

    def _inputs_of(self, batch: Any) -> list[Leaf]:
        return leaves_of(batch, in_bulk=False) + self._timeline.draws.ahead()

    def _check_time(self) -> None:
        if self._deadline is None:  # getting back to the state before the step does not count
            self._deadline = time.monotonic() + self._seconds * _SHARE_OF_THE_LIMIT
        elif time.monotonic() > self._deadline:
            raise ReplayTimedOut(
                f"the replay did not finish within {duration(self._seconds)} (--replay-timeout)"
            )

    @contextlib.contextmanager
    def _failing_cleanly(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, ReplayStopped):
            raise
        except BaseException as error:
            reason = f"{type(error).__name__}: {one_line(message_of(error)):.200}"
            raise ReplayStopped(f"the replay failed with {reason}") from error


def spoiled_variables(error: BaseException, *, only_the_loss: bool = False) -> list[Any]:
    """The non-finite variables of the user's frames that `error` passed, a loss first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    return spoiled_in(frames, only_the_loss=only_the_loss)


def spoiled_in(frames: Iterable[FrameType], *, only_the_loss: bool = False) -> list[Any]:
    leaves = [
        leaf
        for frame in frames
        if is_user_file(frame.f_code.co_filename)
        for name, value in frame.f_locals.items()
        for leaf in leaves_of(value, name)
        if not only_the_loss or (is_named_loss(leaf.path) and size_of(leaf.value) == 1)
    ]
    values = [leaf.value for leaf in sorted(leaves, key=lambda leaf: not is_named_loss(leaf.path))]
    return [value for value, n in zip(values, count_non_finite(values), strict=True) if any(n)]
