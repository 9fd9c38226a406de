"""Knows which batch is being trained on. That need not be the last that a loader delivered.

accelerate reads one ahead, and Trainer a whole window of accumulation. So the first uses of each
source are matched by value against the caller's variables, which shows how far it lags.
"""

from __future__ import annotations

import _thread
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from errdiag._checks.run.inside.frames import variables_of
from errdiag._checks.run.inside.marks import Mark, arrays_in, mark_of
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.splits import beneath_subsets
from errdiag._checks.run.pulse import BATCHES

_REMEMBERED = 300
_MOST_FRAMES = 12
_MOST_MATCHES = 300
_USES_TO_FILL_A_QUEUE = 16


@dataclass(slots=True, eq=False)
class Batch:
    """Marks are much of what a step would pay, and one that is trained on at once needs none."""

    number: int  # among those of its source
    indices: Sequence[int]  # empty for a stream
    source: str  # the dataset's class
    loader: Callable[[], Any]  # a weak reference, if it is PyTorch's
    arrays: list[Any]  # its first ones, until it is marked
    _marks: tuple[Mark, ...] | None = None

    @property
    def marks(self) -> tuple[Mark, ...]:
        if self._marks is None:
            arrays = (each() if type(each) is weakref.ref else each for each in self.arrays)
            self._marks, self.arrays = tuple(filter(None, map(mark_of, arrays))), []
        return self._marks

    def let_go(self) -> None:
        """From now on it can be marked only while the script itself keeps its arrays."""
        self.arrays = list(map(weakref.ref, self.arrays))

    def context(self, guilty: Sequence[int]) -> dict[str, str]:
        """What a finding says of where these of its samples come from."""
        loader = self.loader() if len(guilty) == 1 else None
        beneath = {} if loader is None else beneath_subsets(loader.dataset, guilty[0])
        return {"dataset": self.source, **beneath}

    def has(self, array: Any) -> bool:
        """Whether `array`, on the host, equals one that the loader delivered in it."""
        return getattr(array, "is_cpu", True) and mark_of(array) in self.marks


@dataclass
class BatchSource:
    """One loader, over all its epochs."""

    name: str
    loader: Callable[[], Any] = lambda: None
    iterator: Callable[[], Any] = lambda: None  # that which last delivered, if it is PyTorch's
    recent: deque[Batch] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    delivered: int = 0
    is_exhausted: bool = False
    used: int = -1  # the number of the batch that was last trained on
    finished: int = -1  # and of the last that has been through an update
    lags: list[int] = field(default_factory=list)  # behind the newest, as matched by value
    newest_at_first_use: int | None = None
    thread: int = 0  # that which last read it
    pass_ends: tuple[int, int] = (0, 0)  # `delivered` after the last pass, and the last trained on

    def end_pass(self) -> None:
        before, trained = self.pass_ends
        self.pass_ends = (self.delivered, self.delivered if self.used >= before else trained)
        self.is_exhausted = True


class Batches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.on_delivery: list[Callable[[BatchSource, Batch, Any], None]] = []
        #: The script may have left the newest batch before its update.
        self.on_passed_over: list[Callable[[], None]] = []
        self._begin()
        recorder.on_fork.append(self._begin)

    def _begin(self) -> None:
        self.source: BatchSource | None = None  # the last to deliver, or to be trained on
        self._trained: BatchSource | None = None
        self._interrupted: BatchSource | None = None  # by another, since the last use
        self._unused: Batch | None = None  # the newest, while it holds its arrays
        self._is_fresh = False  # `source` has delivered since the last use

    def deliver(self, source: BatchSource, indices: Sequence[int], data: Any) -> None:
        hosts = arrays_in(data, on_the_host=True)
        batch = Batch(source.delivered, indices, source.name, source.loader, hosts)
        self._mark_the_unused()
        self._unused = batch
        source.recent.append(batch)
        source.delivered += 1
        if self._is_fresh and self.source is not source:
            is_held = self._interrupted is not None and self._interrupted is self._trained
            self._interrupted = self._interrupted if is_held else self.source
        source.is_exhausted, source.thread = False, _thread.get_ident()
        self.source, self._is_fresh = source, True
        self._recorder.progress()
        self._recorder.pulse.slots[BATCHES] += 1
        self._recorder.pulse.batch = _expected(source).indices
        for listener in self.on_delivery:
            listener(source, batch, data)

    def _mark_the_unused(self) -> None:
        unused, self._unused = self._unused, None
        if unused:
            unused.marks  # noqa: B018 - reading them makes them, and lets go of its arrays

    def use(self, *, has_gone_bad: bool = False, may_be_replayed: bool = False) -> Batch | None:
        """The batch that the caller is about to train on. A bad one is worth a search."""
        batch = self._choose(has_gone_bad=has_gone_bad)
        if batch and batch is self._unused and not may_be_replayed:
            batch.let_go()
            self._unused = None
        else:
            self._mark_the_unused()
        return batch

    def _choose(self, *, has_gone_bad: bool) -> Batch | None:
        other = self._interrupted
        if other:
            self._resume()
        self._trained, self._interrupted, self._is_fresh = self.source, None, False
        if (source := self.source) is None:
            return None
        # Of two loaders in one step, it is the one whose batch has brought the NaN.
        if has_gone_bad and other and other is not source:
            guilty = _match(other, _callers(), _is_spoiled)
            if guilty and guilty.number == other.delivered - 1:
                self._use(source)
                return guilty
        return self._use(source, has_gone_bad=has_gone_bad)

    def _use(self, source: BatchSource, *, has_gone_bad: bool = False) -> Batch | None:
        newest = source.delivered - 1
        if source.is_exhausted and source.finished == newest:
            # The script has kept its batches, as `itertools.cycle` does, or has other data now.
            return _match(source, _callers()) if has_gone_bad else None
        if source.newest_at_first_use is None:
            source.newest_at_first_use = newest
        batch = _expected(source)
        # The first burst of deliveries shows the least lag and the greatest.
        is_learning = newest == source.newest_at_first_use and len(source.lags) < _MOST_MATCHES
        is_queued = source.thread != _thread.get_ident()  # so its lag varies
        is_learning |= is_queued and len(source.lags) < _USES_TO_FILL_A_QUEUE
        if is_learning and newest > source.used + (not source.lags):
            batch = _match(source, _callers()) or batch
            source.lags.append(newest - batch.number)
        source.used = batch.number
        if source.lags:
            self._recorder.pulse.batch = _expected(source).indices
        return batch

    def _resume(self) -> None:
        """Go back to the training loader, if an evaluation came between its batch and the use."""
        earlier, last = self._interrupted, self.source
        if earlier and last and last is not self._trained and not earlier.is_exhausted:
            is_doubtful = earlier is self._trained or last.is_exhausted
            if is_doubtful and (batch := _match(earlier, _callers())):
                self.source = earlier if batch.number > earlier.used else last

    def finish(self) -> None:
        """Note that the batches used so far have been through an update."""
        if self.source:
            self.source.finished = self.source.used

    def last_used(self) -> Batch | None:
        recent = reversed(self.source.recent) if self.source else ()
        return next((b for b in recent if self.source and b.number == self.source.used), None)

    def may_be_unused(self) -> bool:
        """Whether the batch in hand has had no gradient yet, as far as a loader shows."""
        return self.source is None or self._is_fresh

    def leave(self, source: BatchSource) -> None:
        """Note that the script asks for the next batch, or has dropped its iterator."""
        is_for_training = source.used >= 0 or self._trained is None
        is_unfinished = self._is_fresh or source.finished < source.used
        if is_unfinished and source is self.source and is_for_training:
            for listener in self.on_passed_over:
                listener()

    def left_unused(self) -> int:
        """How many batches came after the last that was trained on, in the same pass."""
        source = self._trained
        return 0 if source is None or any(source.lags) else source.pass_ends[1] - 1 - source.used

    def holding(self, arrays: Iterable[Any]) -> Batch | None:
        """The latest batch that one of these NumPy arrays is a part of, in whatever shape."""
        recent = self.source.recent if self.source else ()
        for _, elements in filter(None, map(mark_of, arrays)):
            same = [b for b in recent if any(known == elements for _, known in b.marks)]
            if same and _are_alike(same):
                return same[-1]
        return None

    def held_by(
        self, frames: Iterable[FrameType], *, in_model: bool, in_loop: bool
    ) -> Batch | None:
        """The batch that `frames`, innermost first, were working on. A save has none."""
        if (source := self.source) is None or (source.is_exhausted and not any(source.lags)):
            return None
        matched = _match(source, frames)
        batch = matched or _expected(source)
        is_trained_on = in_loop and source.used >= 0
        is_open = batch.number > source.finished and (matched or is_trained_on)
        return batch if in_model or is_open else None


def _expected(source: BatchSource) -> Batch:
    if not source.lags:
        return source.recent[-1]
    newest, lags = source.delivered - 1, source.lags
    least = 0 if source.is_exhausted else min(lags)
    number = min(max(source.used + 1, newest - max(lags)), newest - least)
    return source.recent[max(number - newest - 1, -len(source.recent))]


def _match(
    source: BatchSource,
    frames: Iterable[FrameType],
    counts: Callable[[Any], bool] = lambda array: True,
) -> Batch | None:
    """The batch that the innermost variable belongs to, of those that belong to just one."""
    for frame, _ in zip(frames, range(_MOST_FRAMES), strict=False):
        votes: Counter[int] = Counter()
        for value in variables_of(frame).values():
            arrays = (array for array in arrays_in(value) if _has_a_like(source, array))
            marks = {mark for array in arrays if (mark := mark_of(array)) and counts(array)}
            owners = [[b for b in source.recent if mark in b.marks] for mark in marks]
            # An equal batch of an earlier epoch has the same samples.
            sure = {same[-1].number for same in owners if same and _are_alike(same)}
            votes.update(sure if len(sure) == 1 else ())
        if votes:
            ahead = [number for number in votes if number >= source.used] or list(votes)
            return source.recent[max(ahead, key=lambda n: (votes[n], n)) - source.delivered]
    return None


def _is_spoiled(array: Any) -> bool:
    is_finite = sys.modules[type(array).__module__].isfinite
    return not is_finite(array).all()


def _are_alike(batches: list[Batch]) -> bool:
    return all(batch.marks == batches[0].marks for batch in batches)


def _has_a_like(source: BatchSource, array: Any) -> bool:
    """Only an array with a batch's number of rows is worth reading from its device."""
    rows = None if getattr(array, "is_nested", False) else tuple(array.shape[:1])
    return any(shape[:1] == rows for b in source.recent for shape, _ in b.marks)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("errdiag."):
            yield frame
        frame = frame.f_back
