"""Chooses the lines of a log that are worth parsing, which in a large log are very few.

They are its head and its tail, the lines around each known phrase, and whatever the parser asks
to see after those. A small log is all head and tail.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from errdiag._logs.files.sources import CHUNK
from errdiag._logs.parsing.log import PHRASES, Log
from errdiag._logs.parsing.losses import non_finite_offsets

if TYPE_CHECKING:
    from errdiag._logs.files.sieve import Sieve

HEAD_BYTES = 1 << 17
TAIL_BYTES = 1 << 15

_CONTEXT_LINES = 2
_LONGEST_LINE = 1 << 20  # a longer one is parsed in pieces
_OVERLAP = 1 << 12  # of those pieces, so that no phrase is lost at a cut


class SharedSieve:
    """One sieve for all the logs of a job, made only if one is large: it needs NumPy."""

    @functools.cached_property
    def sieve(self) -> Sieve:
        from errdiag._logs.files.sieve import Sieve

        return Sieve(PHRASES)


class Skimmer:
    def __init__(self, log: Log, shared: SharedSieve) -> None:
        self.lines = 0  # the newlines before the buffer
        self.has_text = False
        self._log = log
        self._shared = shared
        self._buffer = bytearray()
        self._head_left = HEAD_BYTES
        self._mid_line = False
        self._begin_block()

    def add(self, data: bytes) -> None:
        self.has_text = self.has_text or bool(data.translate(None, b"\0\xef\xbb\xbf").strip())
        self._buffer += data
        while len(self._buffer) >= CHUNK + TAIL_BYTES:
            limit = len(self._buffer) - TAIL_BYTES
            if end := self._line_start(limit):
                self._skim(end)
            elif limit > _LONGEST_LINE:
                self._skim(limit, overlap=_OVERLAP)
            else:
                break

    def catch_up(self, *, final: bool) -> None:
        """Parse what was held back as the tail. Unless `final`, half a line waits for its rest."""
        size = len(self._buffer)
        is_large = size > 2 * HEAD_BYTES or (size > 2 * TAIL_BYTES and self._head_left <= 0)
        if is_large and (body := self._line_start(size - TAIL_BYTES)):
            self._skim(body)
        if end := len(self._buffer) if final else self._last_line_end():
            self._begin_block()
            self._feed(0, end)
            self.lines += self._buffer.count(b"\n", 0, end)
            self._mid_line = self._buffer[end - 1] != 10
            del self._buffer[:end]
        if final:
            self.lines += self._mid_line
            self._mid_line = False

    def _skim(self, end: int, overlap: int = 0) -> None:
        """Parse what matters of the buffer up to `end`, and drop that part."""
        buffer, sieve, log = self._buffer, self._shared.sieve, self._log
        newlines = sieve.load(buffer, end)
        offsets = sieve.phrases()
        self._begin_block()
        if self._head_left > 0:
            self._feed(0, self._line_end(min(self._head_left, end - 1), end))
            self._head_left -= end
        if sieve.may_hold_non_finite():
            offsets += non_finite_offsets(buffer, end, in_table=log.columns.in_table)
        for offset in sorted(offsets):
            self._visit(offset, end, _CONTEXT_LINES)
        # The last value of a loss that is non-finite decides whether it stayed so.
        for offset in sorted(buffer.rfind(name, 0, end) for name in log.losses.watched()):
            self._visit(offset, end, 0)
        self._follow_up(end - 1, end)
        # The last lines stay, as the context of the next block's first.
        cut = end - overlap if overlap else self._context_start(end, _CONTEXT_LINES)
        cut = cut if end - cut <= _OVERLAP and cut else end
        self.lines += newlines - buffer.count(b"\n", cut, end)
        self._mid_line = buffer[cut - 1] != 10
        del buffer[:cut]

    def _begin_block(self) -> None:
        self._cursor = 0
        self._number = self.lines + 1  # of the line at the cursor

    def _visit(self, offset: int, end: int, context: int) -> None:
        """Parse the line at `offset`, and the `context` lines before it."""
        self._follow_up(offset, end)
        if offset < self._cursor:
            return
        start = self._context_start(self._line_start(offset, self._cursor), context)
        self._feed(start, self._line_end(offset, end))

    def _context_start(self, start: int, lines: int) -> int:
        for _ in range(lines):
            if start > self._cursor:
                start = self._line_start(start - 1, self._cursor)
        return start

    def _follow_up(self, offset: int, end: int) -> None:
        while self._log.wants_more and self._cursor <= offset:
            self._feed(self._cursor, self._line_end(min(self._cursor + 4096, end - 1), end))

    def _feed(self, start: int, stop: int) -> None:
        self._number += self._buffer.count(b"\n", self._cursor, start)
        *whole, rest = self._buffer[start:stop].split(b"\n")
        for line in whole:
            self._log.read_line(self._number, line)
            self._number += 1
        if rest:
            self._log.read_line(self._number, rest)
        self._cursor = stop

    def _line_start(self, offset: int, floor: int = 0) -> int:
        """A progress bar's redraws, which end in a carriage return, count as lines here."""
        newline = self._buffer.rfind(b"\n", floor, offset)
        if offset - max(newline, floor) > _OVERLAP:
            newline = max(newline, self._buffer.rfind(b"\r", floor, offset))
        return max(newline + 1, floor)

    def _last_line_end(self) -> int:
        return max(self._buffer.rfind(b"\n"), self._buffer.rfind(b"\r")) + 1

    def _line_end(self, offset: int, end: int) -> int:
        newline = self._buffer.find(b"\n", offset, end)
        if newline < 0 or newline - offset > _OVERLAP:
            carriage_return = self._buffer.find(b"\r", offset, end if newline < 0 else newline)
            newline = newline if carriage_return < 0 else carriage_return
        return newline + 1 or end
