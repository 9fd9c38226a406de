"""A titled part of a report, in a form that the terminal and Markdown can both draw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    """A table, if it has `rows`, and then `lines`. All text is plain: the renderer escapes it."""

    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
