"""Finds all the bad lines of a JSON Lines, CSV or text file. The library stops at the first."""

from __future__ import annotations

import codecs
import itertools
import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from errdiag._diagnose.capture import message_of
from errdiag._sources.hugging_face.line_formats import FORMATS, RowText, Text
from errdiag._sources.interface import ReadFault

_BLOCK_BYTES = 1 << 22
_MOST_IN_A_ROW = 100  # past these the file is of another schema, and each try is slow


class BadLines:
    """Blocks of lines go back to the library, which alone knows what it accepts."""

    def __init__(
        self, read: Callable[..., Any], arguments: dict[str, Any], path: str, form: Text
    ) -> None:
        self._read, self._arguments, self._path, self._form = read, arguments, path, form
        self._in_a_row = 0
        self.found = 0  # bad lines
        self.error: Exception | None = None  # why the rest of the file cannot be had

    @classmethod
    def of(cls, read: Any, arguments: dict[str, Any]) -> BadLines | None:
        """None unless `read` is one of those builders', on one file with a row for each line."""
        builder: Any = getattr(read, "__self__", None)
        try:
            form = FORMATS[type(builder).__name__](builder.config)
            (files,) = arguments["files_iterables"]
            (path,) = files
            is_utf8 = codecs.lookup(builder.config.encoding or "utf-8").name.startswith("utf-8")
        except Exception:
            return None
        return cls(read, arguments, path, form) if is_utf8 and form.is_by_lines() else None

    def after(self, count: int) -> Iterator[Any]:
        """Tables and faults for all but the first `count` rows."""
        block: list[RowText] = []
        size = 0
        for line in self._lines(count):
            block.append(line)
            if (size := size + len(line.text)) > _BLOCK_BYTES:
                yield from self._in_order(block)
                block, size = [], 0
                if self._in_a_row > _MOST_IN_A_ROW:
                    return
        yield from self._in_order(block)

    def _lines(self, start: int) -> Iterator[RowText]:
        """The builder's `open` knows URLs, archives and the user's credentials."""
        opener = self._read.__globals__.get("open", open)
        try:
            with opener(self._path, "rb") as file:
                yield from self._form.rows(file, start)
        except Exception as error:
            self.error = error

    def _in_order(self, block: list[RowText]) -> Iterator[Any]:
        """The sound lines are read together, as a column's type may be inferred from them all."""
        pieces = deque(self._halving([line for line in block if not line.fault]))
        for fault, run in itertools.groupby(block, lambda line: line.fault):
            left = len(list(run))
            if fault:
                self.found += 1
                yield fault
            while left and not fault:
                if not pieces:  # the halving has given up
                    return
                piece = pieces.popleft()
                if type(piece) is not ReadFault and len(piece) > left:
                    pieces.appendleft(piece.slice(left))
                    piece = piece.slice(0, left)
                left -= 1 if type(piece) is ReadFault else len(piece)
                yield piece

    def _halving(self, lines: list[RowText]) -> Iterator[Any]:
        if not lines or self._in_a_row > _MOST_IN_A_ROW:
            return
        try:
            tables = self._parse(lines)
        except Exception as error:
            failure = error
        else:
            self._in_a_row = 0
            yield from tables
            return
        if len(lines) > 1:
            yield from self._halving(lines[: len(lines) // 2])
            yield from self._halving(lines[len(lines) // 2 :])
            return
        self._in_a_row += 1
        self.found += 1
        if self._in_a_row > _MOST_IN_A_ROW:
            self.error = failure
        else:
            yield ReadFault(failure, message=f"line {lines[0].number}: {message_of(failure)}")

    def _parse(self, lines: list[RowText]) -> list[Any]:
        log = logging.getLogger(self._read.__module__)  # it would name each temporary file
        was_disabled, log.disabled = log.disabled, True
        try:
            with tempfile.NamedTemporaryFile(prefix="errdiag-", suffix=self._form.suffix) as file:
                file.writelines([self._form.head, *(line.text for line in lines)])
                file.flush()
                arguments = self._arguments | {"files_iterables": [[file.name]]}
                tables = [table for _, table in self._read(**arguments)]
        finally:
            log.disabled = was_disabled
        if (rows := sum(map(len, tables))) != len(lines):  # or later ones would get wrong numbers
            raise ValueError(f"the library reads it as {rows} rows")
        return tables
