"""Keeps the last good state: an occasional copy on the host, and the batches since that copy."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from errdiag._checks.steps.rollback.draws import Draws
from errdiag._checks.steps.rollback.large_arrays import LargeArrays
from errdiag._checks.steps.rollback.roots import Root, find_roots
from errdiag._checks.steps.rollback.snapshot import RandomState, Snapshot
from errdiag._values.arrays import kind_of
from errdiag._values.non_finite import surely_finite
from errdiag._values.objects import Leaf, Walk, holder_kind, leaves_of
from errdiag._values.pytrees import PytreeNames

Advance = Callable[[Any, Any], Any]  # from a state and a batch to the next state

COPY_EVERY_STEP_BELOW = 1 << 20  # bytes, where each array counts for some more than it has
_BYTES_PER_ARRAY = 1 << 14
_STEP_TIME_PER_COPY_TIME = 150
_KEPT_BATCH_BYTES = 256 << 20
_LONGEST_ACCUMULATION = 64  # steps


class Surroundings:
    """The random generators, the iterators, and the variables with no array, such as counters.

    A step that is run again sees them as they were. They are not rolled back after a failure:
    the dataset may share them, and a count of steps should go on.
    """

    def __init__(self, roots: list[Root], left_out: set[int], draws: Draws) -> None:
        self._roots = roots
        self._values = Snapshot([root.get() for root in roots], left_out)
        self._random = RandomState()
        self.positions = draws.positions()
        self.nbytes = self._values.nbytes

    def restore(self) -> None:
        for root, value in zip(self._roots, self._values.restore({}), strict=True):
            root.set(value)
        self._random.restore()
        Draws.seek(self.positions)


@dataclass
class _Step:
    index: int
    batch: Snapshot  # a step may change or donate its batch, and a loader may reuse its buffers
    surroundings: Surroundings


class Timeline:
    """Call `begin` before each step, and `accept` after one that passed."""

    def __init__(self, step: Any, state: Any, dataset: Any, advance: Advance) -> None:
        self.state = state
        self.loose: list[Leaf] = []  # the numbers in the variables that hold no array
        self._caveats: dict[str, None] = {}
        self._advance = advance
        self._names = PytreeNames()
        # A weight is named after the first variable that leads to it: a model before its trainer.
        roots = find_roots(step, state, dataset)
        self._roots = sorted(roots, key=lambda root: holder_kind(root.get()) == "library")
        self._plain_roots = self._roots
        self._dataset = id(dataset)
        self._left_out = {self._dataset}
        self._copy: Snapshot | None = None
        self._copy_seconds = 0.0
        self._since: list[_Step] = []
        self._backlog_bytes = 0
        self.backlog_seconds = 0.0  # what it takes to get from the copy to the last good state
        self._current: _Step | None = None  # the step under way, or the one that failed
        self._was_rewound = False
        self._last_good: _Step | None = None
        walk = self._walk()
        of_the_state = {id(leaf.value) for leaf in leaves_of(state)}
        beside = (leaf for leaf in walk.leaves if id(leaf.value) not in of_the_state)
        self.large = LargeArrays(beside, {root.path for root in self._roots})
        self._left_out |= self.large.ids
        self.draws = Draws(self._roots, walk.holders.values(), self._left_out)

    def caveats(self) -> list[str]:
        return [*self._caveats, *self.large.caveats()]

    def leaves(self) -> list[Leaf]:
        """The numbers of the state, and of each variable that holds an array."""
        return self._walk(self._names.leaves_of(self.state)).leaves

    def holders(self) -> list[Any]:
        """The objects that those numbers lie in."""
        return list(self._walk().holders.values())

    def variables(self) -> list[tuple[str, Any]]:
        return [("state", self.state), *((root.path, root.get()) for root in self._roots)]

    def surroundings(self) -> Surroundings:
        return Surroundings(self._plain_roots, self._left_out, self.draws)

    def begin(self, index: int, batch: Any) -> None:
        """Roll back if the last step failed."""
        self.draws.record()
        if self._current is not None:
            going_on = [root for root in self._plain_roots if not _may_be_trained(root.get())]
            now = Surroundings(going_on, self._left_out, self.draws)
            self.rewind()
            self._drop_spoiled_gradients()
            now.restore()
            self.draws.record()
        elif self._is_copy_due():
            self._take_copy()
        self._current = _Step(index, Snapshot([batch]), self.surroundings())
        self._was_rewound = False

    def accept(self, seconds: float) -> None:
        """If a replay has cleared the step, it runs once more as written, for its state."""
        assert self._current is not None
        if self._was_rewound:
            batch = self.rewind()
            try:
                self.state = self._advance(self.state, batch)
            except Exception as error:
                self._note_unrepeatable(error)
                return
        self._since.append(self._current)
        self._backlog_bytes += self._current.batch.nbytes + self._current.surroundings.nbytes
        self._backlog_bytes += _BYTES_PER_ARRAY
        self.backlog_seconds += seconds
        self._last_good, self._current = self._current, None

    def take_in_large_arrays(self) -> None:
        """After a step that passed: those that have changed are copied and checked from here on."""
        self._left_out = {self._dataset, *self.large.ids}
        self._copy = None

    @contextlib.contextmanager
    def with_a_good_batch(self) -> Iterator[bool]:
        """Put the last step that passed, if there is one, in the place of the one that failed."""
        self.rewind()
        self._drop_spoiled_gradients()
        failed, self._current = self._current, self._last_good or self._current
        try:
            yield self._last_good is not None
        finally:
            self._current = failed

    def rewind(self) -> Any:
        """Go back to just before the current step, and return its batch."""
        assert self._current is not None
        batches = self.rewind_to_copy()
        if self._since:
            try:
                for _ in self._since:
                    self.state = self._advance(self.state, next(batches)[1])
            except Exception as error:
                self._note_unrepeatable(error)
                self._forget_backlog()
                return self.rewind()
            if not self._spoiled_gradients():
                self._take_copy()
        self._current.surroundings.restore()
        return self._current.batch.copy()[0]

    def rewind_to_copy(self) -> Iterator[tuple[int, Any]]:
        """Go back to the copy. The result yields each index and batch since, the current too."""
        assert self._copy is not None and self._current is not None
        self._was_rewound = True
        for name in self.draws.unrecorded:
            self._caveats[
                f"The items that steps drew from {name} when they were run again: it is an "
                "iterator that errdiag cannot set back."
            ] = None
        holders = self._walk().holders
        self.state, *values = self._copy.restore(holders)
        for root, value in zip(self._roots, values, strict=True):
            root.set(value)
        return map(_batch_in_its_surroundings, [*self._since, self._current])

    def gradients(self) -> list[Leaf]:
        tensors = (leaf for leaf in self.leaves() if kind_of(leaf.value) == "torch")
        return [
            Leaf(f"{path}.grad", tensor.grad)
            for path, tensor in tensors
            if tensor.is_leaf and tensor.grad is not None
        ]

    def _spoiled_gradients(self) -> list[Any]:
        return [leaf.value for leaf in self.gradients() if not surely_finite(leaf.value)]

    def _drop_spoiled_gradients(self) -> None:
        """One that is still accumulating would fail every later update."""
        if spoiled := self._spoiled_gradients():
            for gradient in spoiled:
                gradient.zero_()
            self._take_copy()

    def _walk(self, of_the_state: list[Leaf] | None = None) -> Walk:
        walk = Walk(self._left_out)
        if of_the_state:
            walk.take(of_the_state)
        else:
            walk.visit(self.state, "state")
            self._names.learn(self.state, walk.leaves)
        self._plain_roots, self.loose = [], []
        for root in self._roots:
            start = len(walk.leaves)
            walk.visit(value := root.get(), root.path)
            if not walk.has_array(value):
                self._plain_roots.append(root)
                self.loose += walk.leaves[start:]
                del walk.leaves[start:]
        if walk.sentinels:
            walk.leaves = [leaf for leaf in walk.leaves if leaf.path not in walk.sentinels]
        for path in walk.partly_read:
            self._caveats[f"The older entries of {path}, a long list of single numbers."] = None
        return walk

    def _is_copy_due(self) -> bool:
        if self._copy is None:
            return True
        weight = self._copy.nbytes + self._copy.arrays * _BYTES_PER_ARRAY
        due = (
            weight < COPY_EVERY_STEP_BELOW
            or self.backlog_seconds > _STEP_TIME_PER_COPY_TIME * self._copy_seconds
            or self._backlog_bytes + self.draws.nbytes > max(weight, _KEPT_BATCH_BYTES)
        )
        # A NaN that waits in an accumulating gradient can only be traced from before it was made.
        return due and (len(self._since) >= _LONGEST_ACCUMULATION or not self._spoiled_gradients())

    def _take_copy(self) -> None:
        self._copy = None  # never two at once
        started = time.perf_counter()
        self._copy = Snapshot([self.state, *map(Root.get, self._roots)], self._left_out)
        self._copy_seconds = time.perf_counter() - started
        self._forget_backlog()

    def _forget_backlog(self) -> None:
        self._since, self._backlog_bytes, self.backlog_seconds = [], 0, 0.0
        if self._last_good:
            self.draws.forget_before(self._last_good.surroundings.positions)

    def _note_unrepeatable(self, error: Exception) -> None:
        self._caveats[
            f"Every step from its exact state: a step that had passed raised "
            f"{type(error).__name__} when it was run again, so the scan went on from an older one."
        ] = None


def _may_be_trained(value: Any) -> bool:
    """A weight or a running total may be a plain float, and must not stay NaN."""
    is_spoiled = not all(surely_finite(leaf.value) for leaf in leaves_of(value))
    return is_spoiled or isinstance(value, float)


def _batch_in_its_surroundings(step: _Step) -> tuple[int, Any]:
    step.surroundings.restore()
    return step.index, step.batch.copy()[0]
