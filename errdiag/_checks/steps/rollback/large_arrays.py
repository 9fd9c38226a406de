"""A large array beside the step is taken for data that it reads, until it is seen to change."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from errdiag._core.text import byte_size
from errdiag._values.arrays import kind_of
from errdiag._values.non_finite import NonFinite, count_non_finite
from errdiag._values.objects import Leaf

LARGEST_COPIED = 64 << 20
_PIECE = 1 << 18  # elements


class _Watched(NamedTuple):
    leaf: Leaf
    checksum: object
    before: NonFinite


class LargeArrays:
    """Reading one takes long, so they are compared after steps 1, 2, 4, 8 and so on."""

    def __init__(self, leaves: Iterable[Leaf], variables: set[str]) -> None:
        large = [leaf for leaf in leaves if _may_be_data(leaf.value, leaf.path in variables)]
        self.ids = {id(leaf.value) for leaf in large}
        self._writable = [leaf for leaf in large if _is_writable(leaf.value)]
        # A mapped file may be far larger than memory.
        self._watched = [
            _Watched(leaf, _checksum(leaf.value), _count(leaf.value))
            for leaf in self._writable
            if not isinstance(leaf.value, np.memmap)
        ]
        self._steps = 0

    def changed(self, *, now: bool) -> list[tuple[Leaf, NonFinite | None]]:
        """Those that have become state, each with its non-finite values if it has gained any."""
        self._steps += 1
        if not now and self._steps.bit_count() > 1:
            return []
        changed = [one for one in self._watched if _checksum(one.leaf.value) != one.checksum]
        self.ids -= {id(one.leaf.value) for one in changed}
        self._watched = [one for one in self._watched if id(one.leaf.value) in self.ids]
        counts = [_count(one.leaf.value) for one in changed]
        return [
            (one.leaf, count if count.exceeds(one.before) else None)
            for one, count in zip(changed, counts, strict=True)
        ]

    def caveats(self) -> list[str]:
        return [
            f"Changes to {path} ({byte_size(array.nbytes)}) in every step: it was taken for data. "
            "If the step trains it, return it from init_state()."
            for path, array in self._writable
            if id(array) in self.ids
        ]


def _may_be_data(array: Any, is_a_variable: bool) -> bool:
    is_bare = is_a_variable and kind_of(array) == "torch" and not array.requires_grad
    return bool((is_bare or isinstance(array, np.ndarray)) and array.nbytes > LARGEST_COPIED)


def _is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def _pieces(array: Any) -> Iterable[Any]:
    flags: Any = ["external_loop", "buffered", "refs_ok"]
    return np.nditer(array, flags, buffersize=_PIECE) if isinstance(array, np.ndarray) else [array]


def _checksum(array: Any) -> object:
    if kind_of(array) == "torch":  # a write through `.data` leaves the version as it is
        return 0 if array.is_inference() else array._version, repr(array.sum().item())
    checksum = 0
    for piece in _pieces(array):
        checksum = zlib.crc32(piece.tobytes(), checksum)
    return checksum


def _count(array: Any) -> NonFinite:
    counts = [count_non_finite([piece])[0] for piece in _pieces(array)]
    return NonFinite(*map(sum, zip(*counts, strict=True)))
