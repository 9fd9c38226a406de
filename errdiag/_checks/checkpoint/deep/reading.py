"""Reads a file's blocks for a job, and keeps what they show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from errdiag._checks.checkpoint.deep.values import NonFiniteCount, count_non_finite
from errdiag._checks.checkpoint.deep.zeros import PAGE, SECTOR, ZeroRun, zero_runs
from errdiag._checks.checkpoint.storage.entries import Reader
from errdiag._checks.checkpoint.tensors import Span, Tensor

_RUNS_PER_SPAN = 16  # that one task keeps of those that start on a page, and of the others


@dataclass
class Readout:
    """What jobs have seen. It is judged once all is in, as a tensor or a hole may span tasks."""

    errors: list[tuple[str, Exception]] = field(default_factory=list)
    tallies: dict[Tensor, NonFiniteCount] = field(default_factory=dict)
    zero_runs: dict[str, list[ZeroRun]] = field(default_factory=dict)
    spans: dict[str, list[Span]] = field(default_factory=dict)  # that were searched for zeros
    digests: dict[str, str] = field(default_factory=dict)
    scanned: set[tuple[str, Tensor]] = field(default_factory=set)  # each with a file that has it
    written: set[tuple[str, Tensor]] = field(default_factory=set)  # those that are not all zeros
    unread: set[str] = field(default_factory=set)  # files with data in a form that we do not know

    def count(self, tensor: Tensor, tally: NonFiniteCount) -> None:
        if self.tallies.setdefault(tensor, tally) is not tally:
            self.tallies[tensor].add(tally)

    def merge(self, other: Readout) -> None:
        self.errors += other.errors
        self.digests |= other.digests
        self.scanned |= other.scanned
        self.written |= other.written
        self.unread |= other.unread
        for tensor, tally in other.tallies.items():
            self.count(tensor, tally)
        for path, runs in other.zero_runs.items():
            self.zero_runs.setdefault(path, []).extend(runs)
        for path, spans in other.spans.items():
            self.spans.setdefault(path, []).extend(spans)


class Reading:
    """What a job reads through. `on_read` is told of every block, and raises to stop the job."""

    def __init__(self, reader: Reader, result: Readout, on_read: Callable[[int], None]) -> None:
        self.result = result
        self.read = reader.read
        self.on_read = on_read
        self._reader = reader
        self._path = reader.file.path
        self._runs: list[ZeroRun] = []
        self._kept: Counter[tuple[int, bool]] = Counter()

    def blocks(self, offset: int, length: int) -> Iterator[memoryview]:
        for block in self._reader.blocks(offset, length):
            self.on_read(len(block))
            yield block

    def scan_raw(self, span: Span, offset: int, length: int) -> None:
        if offset == span.offset:
            self.result.spans.setdefault(self._path, []).append(span)
        for block in self.blocks(offset, length):
            self.scan_values(block, span, offset - span.offset)
            for start, stop in zero_runs(block):
                self._add_run(ZeroRun(offset + start, offset + stop, span, span))
            offset += len(block)

    def scan_values(self, block: memoryview, span: Span, position: int) -> None:
        if block and (key := (self._path, span.tensor)) not in self.result.written:
            self.result.scanned.add(key)
            if any(block[:64]) or np.frombuffer(block, np.uint8).max():
                self.result.written.add(key)
        if tally := count_non_finite(block, span, position, self._path):
            self.result.count(span.tensor, tally)

    def scan_stream(self, blocks: Iterable[memoryview], spans: Iterable[Span]) -> None:
        """Scans decoded bytes, in which `spans` may overlap."""
        waiting = sorted(spans, key=lambda span: -span.offset)
        active: list[Span] = []
        start = 0
        for block in blocks:
            stop = start + len(block)
            while waiting and waiting[-1].offset < stop:
                active.append(waiting.pop())
            for span in active:
                first = max(span.offset, start)
                whole = (min(span.stop, stop) - first) // span.item * span.item
                self.scan_values(block[first - start :][:whole], span, first - span.offset)
            active = [span for span in active if span.stop > stop]
            start = stop

    def close(self) -> None:
        if self._runs:
            self.result.zero_runs.setdefault(self._path, []).extend(self._runs)

    def _add_run(self, run: ZeroRun) -> None:
        runs = self._runs
        if runs and runs[-1].stop == run.start:
            runs[-1] = runs[-1]._replace(stop=run.stop, last=run.last)
            return
        # The one before has ended. The first is kept in any case: an earlier task may lead into it.
        if len(runs) > 1 and not self._is_worth_keeping(runs[-1]):
            runs.pop()
        runs.append(run)

    def _is_worth_keeping(self, run: ZeroRun) -> bool:
        if run.stop - run.start < SECTOR:
            return False
        # Optimizer moments have millions of runs, of which a few show the pattern as well.
        kind = run.first.offset, (run.start + 8) % PAGE <= 16
        self._kept[kind] += 1
        return self._kept[kind] <= _RUNS_PER_SPAN or run.first is not run.last
