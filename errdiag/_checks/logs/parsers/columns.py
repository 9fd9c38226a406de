"""Reads metrics that are printed as a table, with the names only in its heading."""

from __future__ import annotations

import re

_LONGEST_ROW = 400
_MOST_STRAYS = 50  # lines in a row that are no rows, after which the table has ended
_CELL_GAP = re.compile(r" *(?:[,|│┃\t]|  ) *")
_HEADING = re.compile(r"[^\d:='\"]+(?:(?<=[a-z_@-])\d{1,3}[^\d:='\"]*){0,8}")
_NUMBER = re.compile(r"[-+]?(?:\.?\d|nan$|inf$)")


class Columns:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._strays = 0

    @property
    def in_table(self) -> bool:
        return bool(self._names)

    def labelled(self, lowered: str) -> str | None:
        """A row as `step=4 loss=0.5`, or None for any other line."""
        if "loss" in lowered:
            if len(lowered) < _LONGEST_ROW and _HEADING.fullmatch(lowered):
                names = [name for name in _CELL_GAP.split(lowered.strip()) if name]
                if len(names) > 1 and all(name.count(" ") < 2 for name in names):
                    self._names, self._strays = names, 0
            return None
        if not self._names:
            return None
        row = lowered[:_LONGEST_ROW].partition(": ")[0]  # a progress bar may follow
        cells = re.findall(r"[^\s,|│┃]+", row)
        words = sum(not _NUMBER.match(cell) for cell in cells)
        if len(cells) == len(self._names) and 3 * words <= len(cells):
            self._strays = 0
            return " ".join(f"{name}={cell}" for name, cell in zip(self._names, cells, strict=True))
        self._strays += 1
        if self._strays > _MOST_STRAYS:
            self._names = []
        return None
