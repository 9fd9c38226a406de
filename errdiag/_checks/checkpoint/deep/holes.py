"""Tells a hole that a lost write left from the zeros that a healthy tensor has.

Healthy zeros follow the layout of their tensor: whole tensors, whole rows, the same columns in
every row, or a sparse pattern. A hole follows the pages of the file, and tears dense values.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from errdiag._checks.checkpoint.deep import roles
from errdiag._checks.checkpoint.deep.values import has_values_to_check
from errdiag._checks.checkpoint.deep.zeros import PAGE, SECTOR, ZeroRun
from errdiag._checks.checkpoint.faults import Fault
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.tensors import Span
from errdiag._core.failure import Severity

_LOOKS_PER_TENSOR = 8
_NEIGHBOURS = 64  # elements beside an edge that must be dense
_LEAST_TEAR = 8  # elements; a row may end in a few zeros by chance
_SPARSE_RUNS = 3  # that ignore the pages, in one tensor, make a pattern of it

_PADDED = re.compile(r"(?i)embed|wte|wpe|lm_head|shared")
_MATRIX = re.compile(r"(weight|kernel)$")


class _Edge(NamedTuple):
    """One end of a run. `side` is -1 for its start and 1 for its end: the way to the values."""

    offset: int
    span: Span
    side: int

    @property
    def snapped(self) -> int:
        """Moved into the run, past the zero bytes that the neighbouring element has."""
        spare = self.side * (self.offset - self.span.offset) % self.span.item
        return self.offset - self.side * spare

    @property
    def is_inside(self) -> bool:
        return self.span.offset < self.snapped < self.span.stop

    @property
    def column(self) -> int:
        return (self.snapped - self.span.offset) // self.span.item % (self.span.row or 1)

    def meets(self, unit: int) -> bool:
        """Whether it lies on a multiple of `unit` bytes of the file."""
        return min(self.offset % unit, -self.offset % unit) < max(self.span.item, 2)

    def values(self, file: Entry, skip: int = 0, count: int = _NEIGHBOURS) -> Any:
        """`count` elements outside the run, after `skip`, as far as the tensor has them."""
        near = self.snapped + self.side * skip * self.span.item
        start, stop = sorted((near, near + self.side * count * self.span.item))
        start, stop = max(start, self.span.offset), min(stop, self.span.stop)
        return np.frombuffer(file.read(start, stop - start), f"<u{min(self.span.item, 8)}")


def judge_zeros(file: Entry, runs: Iterable[ZeroRun], spans: list[Span]) -> Iterator[Fault]:
    """Yields the holes among `runs`, given in any pieces. `spans` are the file's, in order."""
    joined = [run for run in _joined(runs) if run.stop - run.start >= SECTOR]
    off_page = Counter(run.first for run in joined if not _edges(run)[0].meets(PAGE))
    looks: Counter[Span] = Counter()
    for run in sorted(joined, key=lambda run: not _edges(run)[0].meets(PAGE)):
        looks[run.first] += 1
        if looks[run.first] > _LOOKS_PER_TENSOR:
            continue
        severities = (
            _by_shape(file, run, off_page[run.first]),
            _by_what_it_covers(file, run, spans),
            _by_its_tail(file, run),
        )
        if any(severities):
            looks[run.first] = _LOOKS_PER_TENSOR
            yield _fault(file, run, "error" if "error" in severities else "warning")


def _edges(run: ZeroRun) -> tuple[_Edge, _Edge]:
    return _Edge(run.start, run.first, -1), _Edge(run.stop, run.last, 1)


def _joined(runs: Iterable[ZeroRun]) -> list[ZeroRun]:
    joined: list[ZeroRun] = []
    for run in sorted(runs, key=lambda run: run.start):
        if joined and joined[-1].stop == run.start:
            joined[-1] = joined[-1]._replace(stop=run.stop, last=run.last)
        else:
            joined.append(run)
    return joined


def _by_shape(file: Entry, run: ZeroRun, runs_off_page: int) -> Severity | None:
    start, stop = _edges(run)
    inner = [edge for edge in (start, stop) if edge.is_inside]
    is_tail, length = run.stop == file.size, run.stop - run.start
    is_paged = start.meets(PAGE) and (is_tail or stop.meets(PAGE))
    is_long = length >= PAGE or is_tail or (start.meets(SECTOR) and stop.meets(SECTOR))
    may_tear = is_paged or (is_long and runs_off_page < _SPARSE_RUNS)
    if may_tear and any(_tears_a_row(file, edge) for edge in inner):
        return "error"
    if not is_paged or runs_off_page:
        return None
    dense = [edge for edge in inner if _is_dense(edge.values(file))]
    # The tensor's own layout explains an edge between rows, or at a round index.
    if any((e.column or not e.span.row) and (e.snapped - e.span.offset) % SECTOR for e in dense):
        return "error"
    name = run.first.tensor.name
    if not dense or roles.is_state(run.first.tensor):
        return None
    # Padding comes last, or is the one row of a padding token.
    if len(dense) == 2 and _MATRIX.search(name) and length > (run.first.row + 2) * run.first.item:
        return "error"
    return None if _PADDED.search(name) else "warning"


def _by_what_it_covers(file: Entry, run: ZeroRun, spans: list[Span]) -> Severity | None:
    """Judges zeros up to the end of the file or of a page, over whole matrices of weights."""
    start, stop = _edges(run)
    if run.stop != file.size and not stop.meets(PAGE):
        return None
    first, last = (bisect_left(spans, at, key=lambda span: span.offset) for at in run[:2])
    whole = (span.tensor for span in spans[first:last] if span.row and span.stop <= run.stop)
    if not (matrices := list(filter(roles.is_weight_matrix, whole))):
        return None
    signs = (start.is_inside, start.meets(PAGE), any(map(roles.is_seldom_zero, matrices)))
    if sum(signs) >= 2:
        return "error"
    is_suspect = start.is_inside and not all(map(roles.may_start_at_zero, matrices))
    return "warning" if is_suspect else None


def ends_in_zeros(file: Entry, runs: Iterable[ZeroRun]) -> Span | None:
    """The weight matrix in which dense values give way to zeros up to the end of `file`."""
    for run in _joined(runs)[-1:]:
        start, span = _edges(run)[0], run.first
        is_tail = run.stop == file.size and run.stop - run.start >= SECTOR
        # A zarr chunk at the edge of its array is padded with zeros.
        is_whole = span.row and span.length == span.tensor.elements * span.item
        if is_tail and is_whole and start.is_inside and roles.is_weight_matrix(span.tensor):
            return span if _is_dense(start.values(file)) else None
    return None


def _by_its_tail(file: Entry, run: ZeroRun) -> Severity | None:
    """Judges a file that ends in part of a weight matrix. Whole rows there may be padding."""
    if (span := ends_in_zeros(file, [run])) is None:
        return None
    # The rows of a convolution are too short to show a tear, so a whole filter stands for one.
    rows = accumulate(span.tensor.shape[:0:-1], mul) if span.row < _NEIGHBOURS else ()
    row = next((size for size in rows if size >= _NEIGHBOURS), span.row)
    return "error" if _tears_a_row(file, _Edge(run.start, span._replace(row=row), -1)) else None


def _tears_a_row(file: Entry, edge: _Edge) -> bool:
    """Whether zeros stop part of the way along a row whose neighbour has values there."""
    span = edge.span
    if not has_values_to_check(span.tensor.dtype) or not edge.column:
        return False
    zeros = span.row - edge.column if edge.side < 0 else edge.column
    if zeros < _LEAST_TEAR and not edge.meets(PAGE):
        return False
    beside = edge.values(file)
    if not _is_dense(beside) or len(np.unique(beside)) < _NEIGHBOURS // 8:
        return False
    count = min(zeros, _NEIGHBOURS)
    same_columns = edge.values(file, span.row - count, count)  # of the next row outside the run
    return _is_dense(same_columns) if len(same_columns) else edge.meets(PAGE)


def _is_dense(values: Any) -> bool:
    return len(values) > 0 and int(np.count_nonzero(values)) >= 0.9 * len(values)


def _fault(file: Entry, run: ZeroRun, severity: Severity) -> Fault:
    start, stop = (
        round(edge.offset / SECTOR) * SECTOR if edge.meets(SECTOR) else edge.snapped
        for edge in _edges(run)
    )
    first, last = run.first.tensor.name, run.last.tensor.name
    where = f"in {first}" if first == last else f"from {first} to {last}"
    text = f"has {stop - start:,} zero bytes at offset {start:,}, {where}"
    if severity == "warning":
        text += "; they could be a hole, but also fit the layout of the tensors"
    return Fault("zeroed-range", file.path, text, first, severity)
