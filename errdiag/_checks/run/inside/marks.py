"""Tells one batch from another by a few values of its arrays, in any library or dtype."""

from __future__ import annotations

import functools
import itertools
import marshal
from collections import UserDict
from typing import Any

#: An array's shape, and a hash of a few elements. Every step makes some, so it is a plain tuple.
Mark = tuple[tuple[int, ...], int]

_MOST_ARRAYS = 8
_DEEPEST = 3
_ELEMENTS = 61
_LIBRARIES = {"Tensor": "torch", "ndarray": "numpy"}
_SEQUENCES = (list, tuple)
_CONTAINERS = (*_SEQUENCES, dict, UserDict)


def arrays_in(value: Any, *, on_the_host: bool = False) -> list[Any]:
    """The first few arrays in a batch, the shallowest first."""
    found, waiting = [], [(value, _DEEPEST)]
    for item, depth in waiting:
        kind = type(item)
        if library := _LIBRARIES.get(kind.__name__):
            if kind.__module__ == library and (not on_the_host or getattr(item, "is_cpu", True)):
                found.append(item)
        elif depth and issubclass(kind, _CONTAINERS):
            members = item if issubclass(kind, _SEQUENCES) else item.values()
            waiting += zip(members, itertools.repeat(depth - 1, _MOST_ARRAYS), strict=False)
    return found[:_MOST_ARRAYS]


def mark_of(array: Any) -> Mark | None:
    """None unless it is a dense array of numbers. It reads a few elements, and copies no more."""
    library = type(array).__module__
    if library == "torch":
        try:
            shape, count, gap, stride = _sampling(array.shape, array.stride(), 1)
            elements = array.as_strided((count,), (gap * stride,)).tolist()
        except RuntimeError:  # sparse, nested, quantized, meta, or freed, as FSDP leaves weights
            return None
    elif library == "numpy" and array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
        shape, count, gap, _ = _sampling(array.shape, array.strides, array.itemsize)
        elements = array.flat[: count * gap : gap].tolist()
    else:
        return None
    return shape, hash(marshal.dumps(elements, 2))  # so NaN equals NaN


@functools.lru_cache(maxsize=256)
def _sampling(
    shape: tuple[int, ...], strides: tuple[int, ...], unit: int
) -> tuple[tuple[int, ...], int, int, int]:
    """The shape as a plain tuple, how many elements to read, the gap between them, and a stride.

    They come from the first stretch that is evenly spaced in memory, which one view can reach.
    """
    size, spacing = 1, unit
    for axis, (length, stride) in enumerate(zip(shape[::-1], strides[::-1], strict=True)):
        if length != 1 and stride != size * unit:
            size, spacing = (size, unit) if axis else (length, stride)
            break
        size *= length
    gap = size // _ELEMENTS | 1
    return tuple(shape), 0 if 0 in shape else -(-size // gap), gap, spacing
