"""Whether a state's weights move, where all that can be seen is the state: JAX and NumPy.

A look reads only the weight that moved last time. The others are read when that one has not.
"""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from errdiag._core.failure import Location
from errdiag._learning import stillness
from errdiag._learning.losses import LossWatch
from errdiag._learning.stillness import Reason, Stillness
from errdiag._learning.verdicts import Symptoms
from errdiag._values.arrays import dtype_name, is_inexact, kind_of, size_of, to_host

Leaves = Sequence[tuple[str, Any]]

_FIRST_ELEMENTS = 1 << 20  # read at the start, from the smallest weights
_LONGEST_ACCUMULATION = 1024
_LONGEST_SEARCH = 50  # for a loss scale
_MOST_MOMENTS = 8
_MOST_PATHS = 1 << 14
_WEIGHTS = re.compile(r"params?|model|weights|target")
_MOMENTS = re.compile(r"mu|nu|trace|sum_of_squares|\w*opt_state|inner_state|_?momentums?")
_ACCUMULATORS = re.compile(r"acc|\w*(?:acc_|accum)\w*|\w*grads?(?:_\w+)?")
_STATISTICS = re.compile(r"batch_stats|hyperparams|ema(?:_\w+)?")
_COUNTERS = re.compile(r"\w*(?:scale|count|steps?|loss|norm|learning_rate|lr)")


class StateWatch:
    """`at` is where the step is written."""

    def __init__(self, verdicts: Symptoms, losses: LossWatch, at: tuple[Location, ...]) -> None:
        self._stillness, self._losses, self._at = Stillness(verdicts, losses), losses, at
        self._digests: dict[str, int] = {}
        self._witness: str | None = None
        self._moment_digests: list[int] | None = None
        self._scale: float | None = None
        self._first_step: int | None = None

    def begin(self, leaves: Leaves, trained: Collection[str] = ()) -> None:
        """Take the state that later ones are compared with."""
        state = _State(leaves, trained)
        self._scale, left = state.number("scale"), _FIRST_ELEMENTS
        self._moment_digests = state.moment_digests()
        for path, value in state.weights.items():
            if left > 0:
                self._digests[path] = _digest(value)
            left -= size_of(value)

    def after_step(self, step: int, leaves: Callable[[], Leaves]) -> None:
        """For a caller that can show the state after every step."""
        if self._stillness.count():
            self._look(step, _State(leaves()))

    def look(self, step: int, leaves: Leaves, trained: Collection[str] = ()) -> None:
        """For one that chooses the steps itself, and may know the paths that are `trained`."""
        if self._first_step is None:
            self._first_step = step
            self.begin(leaves, trained)
        else:
            self._stillness.updates = step - self._first_step
            self._look(step, _State(leaves, trained))

    def _look(self, step: int, state: _State) -> None:
        if not state.weights:
            return
        if self._has_moved(state.weights):
            is_idle = self._losses.were_all_zero and state.has_only_zero_moments()
            if is_idle:
                reason = self._placed(stillness.zero_gradients(self._losses), state)
                self._stillness.stood_still(lambda: reason, exactly=False)
            else:
                self._stillness.moved(step)
            return
        before, self._moment_digests = self._moment_digests, state.moment_digests()
        reason_now = self._explain(state, have_moments_moved=before != self._moment_digests)
        self._stillness.stood_still(lambda: reason_now and self._placed(reason_now, state))

    def _has_moved(self, weights: dict[str, Any]) -> bool:
        if self._digests and self._digests.keys().isdisjoint(weights):
            self._digests.clear()
        is_first = not self._digests
        for path in sorted(weights, key=lambda path: path != self._witness):
            before, self._digests[path] = self._digests.get(path), _digest(weights[path])
            if is_first or before not in (None, self._digests[path]):
                self._witness = path
                return True
        return False

    def _placed(self, reason: Reason, state: _State) -> Reason:
        return replace(reason, weights=list(state.weights), locations=self._at)

    def _explain(self, state: _State, *, have_moments_moved: bool) -> Reason | None:
        length, scale = self._stillness.length, state.number("scale")
        if scale is not None and self._scale is not None and scale < self._scale:
            is_searching = scale >= stillness.LOWEST_SCALE and length < _LONGEST_SEARCH
            return None if is_searching else stillness.skipped("the loss scaling", [])
        if (state.number("notfinite_count") or 0) >= min(length, stillness.FEWEST_UPDATES):
            return stillness.skipped("apply_if_finite", [])
        updates = state.number("gradient_step")  # of optax.MultiSteps
        if state.accumulates and length < _LONGEST_ACCUMULATION:
            per_update = self._stillness.updates / updates if updates else math.inf
            if length < stillness.FEWEST_UPDATES * per_update:
                return None
        if self._losses.were_all_zero:
            return stillness.zero_gradients(self._losses)
        if state.number("learning_rate") == 0:
            return stillness.zero_rate()
        dtypes = {dtype_name(getattr(value, "dtype", "")) for value in state.weights.values()}
        if dtypes <= {"bfloat16", "float16"} and (have_moments_moved or not state.moments):
            return stillness.rounded_away(min(dtypes), may_be_meant=False)
        if have_moments_moved:
            return Reason(
                "unapplied",
                "the optimizer's state moves, but its updates are 0 or are not applied",
                "Check that the schedule leaves 0, that no mask freezes every weight, and that "
                "the step returns the result of apply_updates.",
                may_be_meant=True,
            )
        return Reason(
            "lost",
            "every update is thrown away, or is 0",
            "Return the updated state from the step, and pass it to the next. What is changed in "
            "place inside jax.jit is lost: use nnx.jit for an NNX model. Then check that the loss "
            "depends on the weights that are differentiated.",
            may_be_meant=not state.moments and state.number("count") is not None,
        )


class _State:
    """A state's leaves by their part in training, as far as their paths tell."""

    def __init__(self, leaves: Leaves, trained: Collection[str] = ()) -> None:
        self.weights: dict[str, Any] = {}  # the smallest first
        self.moments: list[Any] = []
        self.accumulates = False
        self._numbers: dict[str, Any] = {}
        others: list[tuple[str, Any, re.Pattern[str]]] = []
        for path, value in sorted(leaves, key=lambda leaf: size_of(leaf[1])):
            if not _is_readable(value):
                continue
            words, part = _read(path)
            if not getattr(value, "shape", ()) or size_of(value) == 1:
                name = next((word for word in reversed(words) if word != "value"), "")
                self._numbers["scale" if name.endswith("_scale") else name] = value
                if _COUNTERS.fullmatch(name) and not any(map(_WEIGHTS.fullmatch, words)):
                    continue
            if part is _WEIGHTS and trained and path not in trained:
                part = _MOMENTS
            if is_inexact(value) and part is not _WEIGHTS:
                others.append((path, value, part))
            elif is_inexact(value):
                self.weights[path] = value
        # An optimizer's arrays have the shapes of weights; a lone `mu` is a weight itself.
        shapes = {getattr(value, "shape", ()) for value in self.weights.values()}
        for path, value, part in others:
            is_alone = part is not _STATISTICS and getattr(value, "shape", ()) not in shapes
            if is_alone and (path in trained or not trained):
                self.weights[path] = value
            elif part is _MOMENTS and not is_alone:
                self.moments.append(value)
            self.accumulates |= part is _ACCUMULATORS
        self.accumulates |= "mini_step" in self._numbers

    def number(self, name: str) -> float | None:
        value = self._numbers.get(name)
        return None if value is None else float(next(_on_the_host(value)).real.flat[0])

    def moment_digests(self) -> list[int]:
        return list(map(_digest, self.moments[:_MOST_MOMENTS]))

    def has_only_zero_moments(self) -> bool:
        parts = (part for moment in self.moments for part in _on_the_host(moment))
        return bool(self.moments) and not any(part.any() for part in parts)


@functools.lru_cache(maxsize=_MOST_PATHS)
def _read(path: str) -> tuple[list[str], re.Pattern[str]]:
    """Its words, and its part. The outermost name decides, so that a layer may be called `mu`."""
    words = re.findall(r"[^\W\d]\w*", path)
    for word in words:
        for part in (_STATISTICS, _WEIGHTS, _ACCUMULATORS, _MOMENTS):
            if part.fullmatch(word):
                return words, part
    return words, _WEIGHTS


def _is_readable(value: Any) -> bool:
    if kind_of(value) == "jax":
        return not value.is_deleted() and hasattr(value.dtype, "kind")  # a random key's has none
    return isinstance(value, float) or bool(kind_of(value) and size_of(value))


def _on_the_host(value: Any) -> Iterator[Any]:
    """The parts that this process holds. They are copies: a view would prevent a donation."""
    import numpy as np

    if kind_of(value) != "jax":
        yield to_host(value)
        return
    shards = {str(shard.index): shard for shard in value.addressable_shards}
    yield from (np.array(shard.data) for shard in shards.values())


def _digest(value: Any) -> int:
    digest = 0
    for part in _on_the_host(value):
        digest = zlib.crc32(part.tobytes(), digest)
    return digest
