"""A number over the steps, in memory of a fixed size. It runs in the user's processes too."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

from errdiag._core.picture_details import Gauge, Series

GAUGES: tuple[Gauge, ...] = get_args(Gauge)
_POINTS = 320


class _Bucket(NamedTuple):
    finite: float  # how many of its values were
    non_finite: float
    mean: float
    low: float
    high: float


_FIELDS = len(_Bucket._fields)
_CURVE_BYTES = 8 * (1 + _POINTS * _FIELDS)


class Curve:
    """When the steps outgrow its points, each two become one. Zeroed `memory` is an empty curve."""

    def __init__(self, memory: memoryview) -> None:
        self._numbers = memory.cast("d")  # how often it was halved, and then the points

    @property
    def width(self) -> int:
        """How many steps a point stands for."""
        return 1 << int(self._numbers[0])

    def add(self, step: int, value: float) -> None:
        is_finite = math.isfinite(value)
        self._join(step, is_finite, not is_finite, value, value, value)

    def absorb(self, other: Curve) -> None:
        while self.width < other.width:
            self._halve()
        for step, point in other._points():
            self._join(step, *point)

    def series(self) -> Series:
        points = dict(self._points())

        def column(name: str) -> list[float | None]:
            return [float(f"{getattr(p, name):.6g}") if p.finite else None for p in points.values()]

        return {
            "width": self.width,
            "steps": list(points),
            "mean": column("mean"),
            "low": column("low"),
            "high": column("high"),
            "non_finite": [step for step, point in points.items() if point.non_finite],
        }

    def _join(
        self, step: int, finite: float, non_finite: float, mean: float, low: float, high: float
    ) -> None:
        numbers = self._numbers
        while (place := step >> int(numbers[0])) >= _POINTS:
            self._halve()
        at = 1 + place * _FIELDS
        numbers[at + 1] += non_finite
        if finite:
            before = numbers[at]
            weight = finite / (before + finite)  # a sum of large losses would overflow
            numbers[at + 2] = numbers[at + 2] * (1 - weight) + mean * weight
            numbers[at + 3] = min(numbers[at + 3], low) if before else low
            numbers[at + 4] = max(numbers[at + 4], high) if before else high
            numbers[at] += finite

    def _halve(self) -> None:
        points = list(self._points())
        self._numbers.cast("B")[8:] = bytes(_CURVE_BYTES - 8)
        self._numbers[0] += 1
        for step, point in points:
            self._join(step, *point)

    def _points(self) -> Iterator[tuple[int, _Bucket]]:
        for place in range(_POINTS):
            at = 1 + place * _FIELDS
            point = _Bucket(*self._numbers[at : at + _FIELDS])
            if point.finite or point.non_finite:
                yield place * self.width, point


class Curves(dict[Gauge, Curve]):
    """One for each gauge, in `BYTES` of `memory`, which may be a mapped file."""

    BYTES = len(GAUGES) * _CURVE_BYTES

    def __init__(self, memory: memoryview | None = None) -> None:
        memory = memory or memoryview(bytearray(self.BYTES))
        for place, name in enumerate(GAUGES):
            self[name] = Curve(memory[place * _CURVE_BYTES :][:_CURVE_BYTES])

    def details(self) -> dict[Gauge, Series]:
        """Those that have a point."""
        return {name: series for name, curve in self.items() if (series := curve.series())["steps"]}


def is_worth_sampling(step: int) -> bool:
    """True of one step for each point, for a gauge that costs something to read."""
    return step % (1 << (step // _POINTS).bit_length()) == 0
