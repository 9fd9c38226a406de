"""A range of a file as a seekable file object, for parsers that skip over tensor data."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from errdiag._checks.checkpoint.faults import HEADER_LIMIT, require_within

ReadRange = Callable[[int, int], bytes]

_MOST_AHEAD = 1 << 20


class Window:
    """Reads further ahead the longer it is read in order, so a skip wastes only a few bytes."""

    def __init__(self, read_range: ReadRange, start: int, size: int, ahead: int = 128) -> None:
        self.size = size
        self._read_range = read_range
        self._start = start
        self._position = self._held_at = 0
        self._held = b""
        self._ahead = self._least_ahead = ahead

    def read(self, count: int = -1) -> bytes:
        at = self._position - self._held_at
        if at < 0 or count < 0 or at + count > len(self._held):
            left = max(self.size - self._position, 0)
            count = left if count < 0 else min(count, left)
            require_within(HEADER_LIMIT, count, "has a header")
            in_order = 0 <= at <= len(self._held)
            self._ahead = min(self._ahead * 2, _MOST_AHEAD) if in_order else self._least_ahead
            length = min(max(count, self._ahead), left)
            self._held = self._read_range(self._start + self._position, length)
            self._held_at, at = self._position, 0
        self._position += count
        return self._held[at : at + count]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "a seek before the start")  # zipfile relies on this
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True
