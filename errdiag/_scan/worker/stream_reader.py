"""Reads a stream past its failures, and knows when it has died of one."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Iterable, Iterator
from typing import Any

from errdiag._capture import live_frames, message_of
from errdiag._failure import Failure
from errdiag._scan.protocol import POSITION, WARMING_UP
from errdiag._scan.worker.classes import has_base
from errdiag._scan.worker.seeding import seed_item
from errdiag._scan.worker.session import Session
from errdiag._scan.worker.torch_workers import (
    confine_child_watch,
    death_behind,
    loader_worker_death,
)

# An iterator that raises without advancing would never end, and looks like a run of bad items.
_STUCK_REPEATS, _STUCK_SLOWLY_REPEATS, _STUCK_SLOWLY_SECONDS = 10_000, 100, 60.0
_MOST_IN_A_ROW = 2_000_000

Item = tuple[int, Any, BaseException | None]  # an index, and its item or its error


class StreamReader:
    """Lane `lane` of `lanes` numbers its items as a DataLoader would interleave them."""

    def __init__(
        self,
        session: Session,
        dataset: Iterable[Any],
        length: int | None,
        lane: int = 0,
        lanes: int = 1,
    ) -> None:
        self._session = session
        self._dataset = dataset
        self._is_loader = has_base(dataset, "torch", "DataLoader")
        self._length = length if lanes == 1 else None
        self._first, self._stride = lane, lanes
        self._lost_part_at: int | None = None
        self.exhausted = False
        self.death: str | None = None  # why the rest of the stream cannot be had

    def read(self, end: int | None = None) -> Iterator[Item]:
        """The items below index `end`."""
        pulse, seed = self._session.pulse, self._session.job.config.scan.seed
        index, iterator = self._first, None
        streak = _Streak()
        pulse[WARMING_UP] = 1
        while end is None or index < end:
            pulse[POSITION] = index
            if seed is not None:
                seed_item(seed, index)
            item, failed = None, None
            try:
                if iterator is None:
                    iterator = self._start()
                item = next(iterator)
            except StopIteration:
                self._end(index, streak.last)
                return
            except BaseException as error:
                failed = death_behind(error, iterator) if self._is_loader else error
            pulse[WARMING_UP] = 0
            yield index, item, failed
            if failed is None:
                if streak.last is not None:
                    streak = _Streak()
            elif iterator is None or loader_worker_death(failed):
                self.death = f"the stream could not go on from index {index:,}"
                return
            elif streak.is_stuck_after(failed):
                self.death = f"the stream raised {streak.length:,} times in a row without an item"
                return
            elif self._lost_part_at is None and self._killed_a_source(failed):
                self._lost_part_at = index
            index += self._stride

    def _start(self) -> Iterator[Any]:
        """Starting a DataLoader's workers loads the dataset again, which is not timed."""
        if not self._is_loader:
            return iter(self._dataset)
        workers = getattr(self._dataset, "num_workers", 0)
        with self._session.untimed() if workers else contextlib.nullcontext():
            iterator = iter(self._dataset)
        confine_child_watch()
        return iterator

    def _end(self, index: int, last_error: BaseException | None) -> None:
        """Straight after an error, the end means death, unless that was the last item."""
        if last_error is None:
            died = False
        elif self._length is not None:
            died = index < self._length
        else:
            died = _passed_through_a_generator(last_error)
        if died:
            self.death = f"the stream ended at index {index - self._stride:,}, with that failure"
        elif self._length is not None and index >= self._length:
            self._lost_part_at = None
        self.exhausted = not died and self._lost_part_at is None

    def _killed_a_source(self, error: BaseException) -> bool:
        """A chain of generators, or a DataLoader with several workers, goes on without it."""
        if has_base(getattr(self._dataset, "dataset", None), "torch", "IterableDataset"):
            return ", in __iter__\n" in message_of(error)
        entry = error.__traceback__ and error.__traceback__.tb_next
        return entry is not None and bool(entry.tb_frame.f_code.co_flags & inspect.CO_GENERATOR)

    def ending(self) -> Failure | None:
        message = self.death
        if message is None and self._lost_part_at is not None:
            message = f"a generator inside the stream died at index {self._lost_part_at:,}"
        return Failure("stream-ended", message) if message else None


class _Streak:
    """The failures since the last item."""

    def __init__(self) -> None:
        self.last: BaseException | None = None
        self.length = self._repeats = 0
        self._message = ""
        self._since = 0.0

    def is_stuck_after(self, error: BaseException) -> bool:
        message = message_of(error)
        if self.last is None or message != self._message:
            self._message, self._repeats, self._since = message, 0, time.monotonic()
        self.last = error
        self.length += 1
        self._repeats += 1
        is_slow = time.monotonic() - self._since > _STUCK_SLOWLY_SECONDS
        limit = _STUCK_SLOWLY_REPEATS if is_slow else _STUCK_REPEATS
        return self._repeats >= limit or self.length >= _MOST_IN_A_ROW


def _passed_through_a_generator(error: BaseException) -> bool:
    entry = error.__traceback__
    reader = entry.tb_frame if entry else None
    return any(
        frame.f_code.co_flags & inspect.CO_GENERATOR
        for frame in live_frames(error)
        if frame is not reader
    )
