"""How a file of JSON Lines, CSV or text falls into rows, and what is plainly wrong with one."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from errdiag._sources.interface import ReadFault

_LINES_TO_TELL = 20
#: With these, a row of CSV is not what it would be in a file of its own.
_CSV_OPTIONS = ("skiprows", "nrows", "comment", "skipfooter", "lineterminator", "dialect")


class RowText(NamedTuple):
    number: int  # from 1; that of its first, if a row has several
    text: bytes
    fault: ReadFault | None = None


class Text:
    suffix = ".txt"
    head = b""  # what any file of such rows begins with

    def __init__(self, config: Any) -> None:
        self._config = config

    def is_by_lines(self) -> bool:
        return bool(self._config.sample_by == "line")

    def rows(self, file: Iterable[bytes], start: int) -> Iterator[RowText]:
        """From row `start` on."""
        for number, text in islice(enumerate(_universal_lines(file), 1), start, None):
            yield RowText(number, text, self._undecodable(number, text))

    def _undecodable(self, number: int, text: bytes) -> ReadFault | None:
        try:
            text.decode(errors=self._config.encoding_errors or "strict")
        except UnicodeDecodeError as error:
            return ReadFault(error, message=f"line {number}: {error}")
        return None


class Csv(Text):
    suffix = ".csv"

    def is_by_lines(self) -> bool:
        config = self._config
        is_plain = not any(getattr(config, name) for name in _CSV_OPTIONS)
        return is_plain and len(config.sep or "") == 1 and config.header in ("infer", 0, None)

    def rows(self, file: Iterable[bytes], start: int) -> Iterator[RowText]:
        config, records = self._config, self._records(file)
        width = len(config.names or ())
        if config.header == 0 or (config.header == "infer" and not config.names):
            _, self.head, width = next(records, (0, b"", 0))
        for position, (number, text, fields) in enumerate(records):
            if not position and (not width or fields > width):
                width = fields  # pandas takes what the header lacks for an index
            if position < start:
                continue
            fault = self._undecodable(number, text)
            if fields > width and config.on_bad_lines == "error" and not config.usecols:
                message = f"line {number} has {fields} fields in place of {width}"
                fault = ReadFault(ValueError(message), message=message)
            yield RowText(number, text, fault)

    def _records(self, file: Iterable[bytes]) -> Iterator[tuple[int, bytes, int]]:
        """The number, the text and the count of fields of each. A quoted one may hold line ends."""
        config, taken = self._config, list[bytes]()

        def lines() -> Iterator[str]:
            for text in _universal_lines(file):
                taken.append(text)
                yield text.decode("latin-1")

        names = ("quotechar", "quoting", "escapechar", "doublequote", "skipinitialspace")
        reader = csv.reader(lines(), delimiter=config.sep, **{n: getattr(config, n) for n in names})
        try:
            for fields in reader:
                number, text = reader.line_num - len(taken) + 1, b"".join(taken)
                taken.clear()
                if len(fields) > 1 or text.strip() or not config.skip_blank_lines:
                    yield number, text, len(fields)
        except csv.Error as error:
            number = reader.line_num - len(taken) + 1
            raise csv.Error(f"line {number} may open a quote that never closes: {error}") from None


class JsonLines(Text):
    suffix = ".jsonl"

    def is_by_lines(self) -> bool:
        return self._config.field is None

    def rows(self, file: Iterable[bytes], start: int) -> Iterator[RowText]:
        numbered = ((number, text) for number, text in enumerate(file, 1) if not text.isspace())
        first = list(islice(numbered, _LINES_TO_TELL))
        # One document over many lines has few that are records by themselves.
        is_one = 2 * sum(_syntax_fault(*line) is None for line in first) < len(first)
        if first and not is_one and not first[0][1].lstrip().startswith(b"["):
            for number, text in islice(chain(first, numbered), start, None):
                yield RowText(number, text, _syntax_fault(number, text))


#: By the name of the library's builder.
FORMATS: dict[str, type[Text]] = {"Text": Text, "Csv": Csv, "Json": JsonLines}


def _universal_lines(file: Iterable[bytes]) -> Iterator[bytes]:
    return (text for line in file for text in line.splitlines(keepends=True))


def _syntax_fault(number: int, text: bytes) -> ReadFault | None:
    try:
        if not isinstance(record := json.loads(text.rstrip()), dict):
            raise TypeError(f"it holds a {type(record).__name__} in place of an object")
    except json.JSONDecodeError as error:
        why = error.msg.removesuffix(" at")
        return ReadFault(error, message=f"line {number} is not JSON: {why} at column {error.colno}")
    except (ValueError, TypeError, RecursionError) as error:
        return ReadFault(error, message=f"line {number}: {error}")
    return None
