"""The numbers that a process keeps in a mapped file, where they survive any kind of death.

A process has three files in the scratch folder: NAME.pulse, NAME.record and NAME.stacks.
"""

from __future__ import annotations

import _thread
import itertools
import mmap
import os
from array import array
from collections.abc import Sequence

NONE = -1
MOST_SAMPLES = 4096
_FILE_BYTES = 1024

# The slots:
RECORD = 0  # a change says that the record was written again
PROGRESS = 1  # a change restarts the clocks
STEPS = 2
BATCHES = 3
BACKWARDS = 4
LOSSES = 5  # how many were read
FETCHING = 6  # it is reading a batch from a dataset
SAMPLE = 7  # the index in hand, or NONE
WAITING = 8  # it has asked a loader for a batch
ASKED = 9  # the watcher's last question: odd for a glance, even for a full look
ANSWERED = 10
COLLECTIVES = 11  # how many were begun or finished, as of that answer
_LOSS = 12
_BATCH_LENGTH = 13
_FILE_LENGTH = 14
_BATCH = 16
_FILE = (_BATCH + MOST_SAMPLES) * 8
_HANDS = (_FILE + _FILE_BYTES) // 8  # a thread and its sample, for each that reads beside others
_MOST_HANDS = 128
_THREAD_BITS = (1 << 63) - 1
_BYTES = (_HANDS + 2 * _MOST_HANDS) * 8


class Pulse:
    def __init__(self, path: str | None = None, *, create: bool = False) -> None:
        """With no `path`, one that nobody else sees."""
        self._bytes = memoryview(bytearray(_BYTES))
        if path is not None:
            with open(path, "wb+" if create else "rb+", buffering=0) as file:
                if create:  # on a full disk, a sparse page would fail later, as SIGBUS
                    file.write(self._bytes)
                self._bytes = memoryview(mmap.mmap(file.fileno(), _BYTES))
        self.slots = self._bytes.cast("q")
        self._turns = itertools.count()
        self._batch: Sequence[int] = ()
        if create or path is None:
            self.slots[SAMPLE] = NONE

    @property
    def loss(self) -> float | None:
        return self._bytes.cast("d")[_LOSS] if self.slots[LOSSES] else None

    @loss.setter
    def loss(self, value: float) -> None:
        self._bytes.cast("d")[_LOSS] = value
        self.slots[LOSSES] += 1

    @property
    def batch(self) -> list[int]:
        """The indices that are being fetched, or trained on."""
        return self.slots[_BATCH : _BATCH + self.slots[_BATCH_LENGTH]].tolist()

    @batch.setter
    def batch(self, indices: Sequence[int]) -> None:
        if indices is self._batch:  # a batch is noted as it is fetched, delivered and used
            return
        self._batch, kept = indices, array("q", indices[:MOST_SAMPLES])
        self.slots[_BATCH : _BATCH + len(kept)] = kept
        self.slots[_BATCH_LENGTH] = len(kept)

    @property
    def file(self) -> str:
        """The last that was opened for the sample in hand."""
        return os.fsdecode(bytes(self._bytes[_FILE : _FILE + self.slots[_FILE_LENGTH]]))

    @file.setter
    def file(self, path: str) -> None:
        encoded = os.fsencode(path)[-_FILE_BYTES:]
        self._bytes[_FILE : _FILE + len(encoded)] = encoded
        self.slots[_FILE_LENGTH] = len(encoded)

    def take_up(self, index: int) -> None:
        """Note that the work on a sample begins."""
        self.slots[SAMPLE], self.slots[_FILE_LENGTH] = index, 0

    def hold(self, hand: int | None, index: int) -> int:
        """Note this thread's sample, or NONE. It passes the `hand` that it was last returned."""
        hand = _HANDS + next(self._turns) % _MOST_HANDS * 2 if hand is None else hand
        self.slots[hand + 1] = index
        self.slots[hand] = 0 if index == NONE else _thread.get_ident() & _THREAD_BITS
        return hand

    @property
    def hands(self) -> dict[int, int]:
        """The samples that are held, by thread."""
        pairs = zip(self.slots[_HANDS::2], self.slots[_HANDS + 1 :: 2], strict=True)
        return {thread: index for thread, index in pairs if thread and index != NONE}
