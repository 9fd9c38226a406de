"""Sets of indices, and the `3,17,40-90` lists that name them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from errdiag.errors import ConfigError

_PAGE_BITS = 11
_PAGE = 1 << _PAGE_BITS
_FULL_PAGE = (1 << _PAGE) - 1
_ITEM = re.compile(r"(\d{1,18})(?:\.00?)?(?:-(\d{1,18}))?", re.ASCII)
# A spreadsheet's "12,345" in quotes, or 1,000 with its tell-tale zero.
_GROUPED_DIGITS = re.compile(r'(?=".*"|.*,0)"?([1-9]\d{0,2}(?:,\d{3})+)"?', re.ASCII)


class IndexSet:
    """Non-negative integers as a paged bitmap: a million neighbours take about 150 kB."""

    __slots__ = ("_pages",)

    def __init__(self, indices: Iterable[int] = ()) -> None:
        self._pages: dict[int, int] = {}
        for index in indices:
            self.add(index)

    @classmethod
    def from_ranges(cls, ranges: Iterable[range]) -> IndexSet:
        indices = cls()
        for run in ranges:
            indices.add_range(run)
        return indices

    @classmethod
    def from_text(cls, text: str) -> IndexSet:
        """The inverse of `str`."""
        return cls.from_ranges(parse_ranges(text, "a stored index list"))

    def add(self, index: int) -> None:
        page = index >> _PAGE_BITS
        self._pages[page] = self._pages.get(page, 0) | 1 << (index & _PAGE - 1)

    def add_range(self, run: range) -> None:
        """Add a range of step 1."""
        start = run.start
        while start < run.stop:
            page, offset = divmod(start, _PAGE)
            length = min(run.stop - start, _PAGE - offset)
            self._set_bits(page, ((1 << length) - 1) << offset)
            start += length

    def update(self, other: IndexSet) -> None:
        for page, bits in other._pages.items():
            self._set_bits(page, bits)

    def _set_bits(self, page: int, bits: int) -> None:
        bits |= self._pages.get(page, 0)
        self._pages[page] = _FULL_PAGE if bits == _FULL_PAGE else bits  # full pages share one int

    def ranges(self) -> Iterator[range]:
        """The maximal runs, in order."""
        start = stop = 0
        for page in sorted(self._pages):
            bits, position = self._pages[page], page << _PAGE_BITS
            while bits:
                gap = (bits & -bits).bit_length() - 1
                bits >>= gap
                length = (bits ^ (bits + 1)).bit_length() - 1
                bits >>= length
                if position + gap != stop:
                    if stop:
                        yield range(start, stop)
                    start = position + gap
                stop = position = position + gap + length
        if stop:
            yield range(start, stop)

    def lowest(self, count: int) -> list[int]:
        return list(islice(self, count))

    def __iter__(self) -> Iterator[int]:
        for run in self.ranges():
            yield from run

    def __contains__(self, index: int) -> bool:
        return bool(self._pages.get(index >> _PAGE_BITS, 0) >> (index & _PAGE - 1) & 1)

    def __len__(self) -> int:
        return sum(map(int.bit_count, self._pages.values()))

    def __bool__(self) -> bool:
        return bool(self._pages)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSet) and self._pages == other._pages

    def __or__(self, other: IndexSet) -> IndexSet:
        union = IndexSet()
        union.update(self)
        union.update(other)
        return union

    def __sub__(self, other: IndexSet) -> IndexSet:
        rest = IndexSet()
        for page, bits in self._pages.items():
            if kept := bits & ~other._pages.get(page, 0):
                rest._pages[page] = kept
        return rest

    def __and__(self, other: IndexSet) -> IndexSet:
        return self - (self - other)

    def __str__(self) -> str:
        return format_ranges(self.ranges())

    def __repr__(self) -> str:
        return f"IndexSet({self})"


def format_ranges(ranges: Iterable[range], separator: str = ",") -> str:
    """`3,17,40-90`; both ends of a run are included."""
    return separator.join(
        str(run.start) if len(run) == 1 else f"{run.start}-{run.stop - 1}" for run in ranges
    )


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """The same indices as sorted runs that neither touch nor overlap."""
    merged: list[range] = []
    for run in sorted(ranges, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        elif run:
            merged.append(run)
    return merged


def parse_ranges(text: str, source: str) -> list[range]:
    """Parse indices and runs parted by commas or white space; `#` starts a comment."""
    return merge_ranges(_parse_items(text, source))


def _parse_items(text: str, source: str) -> Iterator[range]:
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        if len(line) < 19 and line.isascii() and line.isdigit():  # what --bad-indices writes
            yield range(int(line), int(line) + 1)
            continue
        where = f"{source}, line {number}" if len(lines) > 1 else source
        line = " ".join(line.partition("#")[0].split()).replace("\u2013", "-").replace(" - ", "-")
        if grouped := _GROUPED_DIGITS.fullmatch(line):
            raise ConfigError(
                f"{where}: {grouped[1]!r} may be one index or two",
                hint="Leave out thousands separators, and leading zeros.",
            )
        for item in re.findall(r"""[^\s,;\[\]"']+""", line):
            match = _ITEM.fullmatch(item)
            if not match:
                raise ConfigError(
                    f"{where}: {item[:40]!r} is not an index",
                    hint="Write whole numbers from 0 and runs, such as 3,17,40-90.",
                )
            first, last = int(match[1]), int(match[2] or match[1])
            if last < first:
                raise ConfigError(
                    f"{where}: the run {item} goes backwards", hint=f"Write {last}-{first}."
                )
            yield range(first, last + 1)
