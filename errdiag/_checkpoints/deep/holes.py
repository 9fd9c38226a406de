"""Tells a hole that a lost write left from the zeros that a healthy tensor has.

Healthy zeros follow the layout of their tensor: whole tensors, whole rows, the same columns in
every row, or a sparse pattern. A hole follows the pages of the file, and tears dense values.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from errdiag._checkpoints.deep.values import has_values_to_check
from errdiag._checkpoints.deep.zeros import PAGE, SECTOR, ZeroRun
from errdiag._checkpoints.faults import Fault
from errdiag._checkpoints.storage import Entry
from errdiag._checkpoints.tensors import Span
from errdiag._failure import Severity

_LOOKS_PER_TENSOR = 8
_NEIGHBOURS = 64  # elements beside an edge that must be dense
_LEAST_TEAR = 8  # elements; a row may end in a few zeros by chance
_OFTEN_ZERO = re.compile(
    r"(?i)embed|wte|wpe|lm_head|lora|mask|exp_avg|moment|trace|opt|grad|cache|queue|\b(mu|nu|tx)\b"
)
_MATRIX = re.compile(r"(weight|kernel)$")


def judge_zeros(file: Entry, runs: Iterable[ZeroRun], spans: list[Span]) -> Iterator[Fault]:
    """`runs` may come in pieces and in any order. `spans` are all those of the file."""
    joined = [run for run in _joined(runs) if run.stop - run.start >= SECTOR]
    off_page = {run.first for run in joined if not _on_page(run.start, run.first)}
    looks: Counter[Span] = Counter()
    blamed: set[Span] = set()
    for run in sorted(joined, key=lambda run: not _on_page(run.start, run.first)):
        if run.first in blamed or looks[run.first] >= _LOOKS_PER_TENSOR or _is_whole(run, spans):
            continue
        looks[run.first] += 1
        if severity := _severity(file, run, spans, is_sparse=run.first in off_page):
            blamed.add(run.first)
            yield _fault(file, run, severity)


def is_suspect(run: ZeroRun) -> bool:
    """False for whole rows that ignore the pages, of which optimizer moments have millions."""
    return (
        run.first != run.last
        or _on_page(run.start, run.first)
        or max(_into_row(run.start, run.first), _into_row(run.stop, run.last)) > 0
    )


def _joined(runs: Iterable[ZeroRun]) -> list[ZeroRun]:
    joined: list[ZeroRun] = []
    for run in sorted(runs, key=lambda run: run.start):
        if joined and joined[-1].stop == run.start:
            joined[-1] = joined[-1]._replace(stop=run.stop, last=run.last)
        else:
            joined.append(run)
    return joined


def _is_whole(run: ZeroRun, spans: list[Span]) -> bool:
    """Whether it is made of whole tensors, and spares some of the file."""
    return not _inside(run) and (run.start > spans[0].offset or run.stop < spans[-1].stop)


def _severity(file: Entry, run: ZeroRun, spans: list[Span], *, is_sparse: bool) -> Severity | None:
    if not _inside(run):
        return "warning" if sum(map(_is_trained_matrix, spans)) > 1 else None
    starts_on_page = _on_page(run.start, run.first)
    stops_on_page = _on_page(run.stop, run.last) or run.stop == file.size
    is_paged = starts_on_page and stops_on_page
    if run.stop - run.start < PAGE and not is_paged:
        return None
    edges = ((run.start, run.first, -1), (run.stop, run.last, 1))
    if any(_tears_a_row(file, *edge) for edge in edges):
        return "error"
    if not is_paged or is_sparse:
        return None
    dense = [(at, span) for at, span, side in edges if _is_dense(_beside(file, at, span, side))]
    if not dense:
        return None
    # The tensor's own layout explains an edge between rows, or at a round index of a flat buffer.
    if any(_into_row(at, span) if span.row else (at - span.offset) % SECTOR for at, span in dense):
        return "error"
    if any(run.start <= s.offset and s.stop <= run.stop and _is_trained_matrix(s) for s in spans):
        return "error"
    return None if _OFTEN_ZERO.search(run.first.tensor.name) else "warning"


def _tears_a_row(file: Entry, edge: int, span: Span, side: int) -> bool:
    """Whether zeros stop part of the way along a row whose neighbour has values there."""
    size = span.item
    if not has_values_to_check(span.tensor.dtype) or not (column := _into_row(edge, span)):
        return False
    zeros = span.row - column if side < 0 else column
    if zeros < _LEAST_TEAR and not _on_page(edge, span):
        return False
    values = _beside(file, edge, span, side)
    if not _is_dense(values) or len(np.unique(values)) < _NEIGHBOURS // 8:
        return False
    # The same columns of the nearest row that the zeros have spared.
    count = min(zeros, _NEIGHBOURS)
    start = _snapped(edge, span, side) + side * span.row * size - (count * size if side > 0 else 0)
    if start < span.offset or start + count * size > span.stop:
        return _on_page(edge, span)
    return _is_dense(_elements(file, start, count, size))


def _beside(file: Entry, edge: int, span: Span, side: int) -> Any:
    """The elements next to an edge, outside the run, if the edge lies within its tensor."""
    size = span.item
    edge = _snapped(edge, span, side)
    if not span.offset < edge < span.stop:
        return np.empty(0)
    start = max(edge - _NEIGHBOURS * size, span.offset) if side < 0 else edge
    stop = edge if side < 0 else min(edge + _NEIGHBOURS * size, span.stop)
    return _elements(file, start, (stop - start) // size, size)


def _elements(file: Entry, start: int, count: int, size: int) -> Any:
    return np.frombuffer(file.read(start, count * size), f"<u{min(size, 8)}")


def _is_dense(values: Any) -> bool:
    return len(values) > 0 and int(np.count_nonzero(values)) >= 0.9 * len(values)


def _snapped(edge: int, span: Span, side: int) -> int:
    """An edge moved into the run, past the zero bytes that a neighbouring element has."""
    size = span.item
    return edge + (span.offset - edge) % size if side < 0 else edge - (edge - span.offset) % size


def _into_row(edge: int, span: Span) -> int:
    """The column at an edge; 0 if it is within an element of the start of a row."""
    size = span.item
    row = span.row * size
    if not row or (into := (edge - span.offset) % row) < size or row - into < size:
        return 0
    return into // size


def _on_page(edge: int, span: Span) -> bool:
    return min(edge % PAGE, -edge % PAGE) < max(span.item, 2)


def _inside(run: ZeroRun) -> bool:
    """Whether either edge lies within a tensor, and not between two."""
    start, stop = _snapped(run.start, run.first, -1), _snapped(run.stop, run.last, 1)
    return run.first.offset < start < run.first.stop or run.last.offset < stop < run.last.stop


def _is_trained_matrix(span: Span) -> bool:
    name = span.tensor.name
    return bool(span.row and _MATRIX.search(name)) and not _OFTEN_ZERO.search(name)


def _fault(file: Entry, run: ZeroRun, severity: Severity) -> Fault:
    start, stop = (
        round(edge / PAGE) * PAGE if _on_page(edge, span) else _snapped(edge, span, side)
        for edge, span, side in ((run.start, run.first, -1), (run.stop, run.last, 1))
    )
    first, last = run.first.tensor.name, run.last.tensor.name
    where = f"in {first}" if first == last else f"from {first} to {last}"
    text = f"has {stop - start:,} zero bytes at offset {start:,}, {where}"
    if severity == "warning" and not _inside(run):
        text = "has only zeros in all of its tensors"
    elif severity == "warning":
        text += "; they fill whole pages of the file, but also fit the tensor's layout"
    return Fault("zeroed-range", file.path, text, first, severity)
