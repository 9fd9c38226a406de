"""Whether a worker's memory grows with every sample."""

from __future__ import annotations

import itertools

from errdiag._core.failure import Failure
from errdiag._core.text import byte_size, counted
from errdiag._processes.capacity import free_memory

_MOST_POINTS = 256
_LEAST_ITEMS = 50
_LEAST_GROWTH = 1 << 26  # an allocator's own ups and downs stay below this
_STRETCHES = 4


class MemoryTrend:
    """A process's private memory, by the number of items that it has fetched."""

    def __init__(self) -> None:
        self._points: list[tuple[int, int]] = []

    def add(self, items: int, size: int | None) -> None:
        points = self._points
        if size is None or items < 0 or (points and items <= points[-1][0]):
            return
        if len(points) > 2 and items - points[-2][0] < items // _MOST_POINTS:
            points.pop()  # the newest is always kept, and the others thin out
        points.append((items, size))

    def growth(self) -> float:
        """Bytes for each item, if it still grew at the end as it did before; else 0.

        The first quarter is left out: there imports, buffers and small caches fill.
        """
        if not self._points or (total := self._points[-1][0]) < _LEAST_ITEMS:
            return 0.0
        marks = (total / 4 + total * 3 / 4 * n / _STRETCHES for n in range(_STRETCHES + 1))
        points = sorted({min(self._points, key=lambda at: abs(at[0] - mark)) for mark in marks})
        (first, start), (last, end) = points[0], points[-1]
        if len(points) < 3 or end - start < _LEAST_GROWTH:
            return 0.0
        mean = (end - start) / (last - first)
        slopes = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(points))
        return mean if min(slopes) > mean / 3 else 0.0


def describe_growth(bytes_each: float, unit: str, length: int | None) -> Failure:
    message = f"a worker's memory grows by {byte_size(bytes_each)} with every {unit}"
    if (free := free_memory()) is not None:
        items = round(float(f"{free / bytes_each:.2g}"))
        message += f"; this machine's {byte_size(free)} would run out after {counted(items, unit)}"
        if length:
            epochs = items / length
            message += f" ({epochs:,.0f} epochs)" if epochs >= 2 else f" ({epochs:.1%} of an epoch)"
    return Failure("memory-growth", message)
