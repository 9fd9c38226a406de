"""The sections for checkpoints."""

from __future__ import annotations

from collections.abc import Iterator

from errdiag._render.sections.section import Section
from errdiag._report import Report


def sections(report: Report) -> Iterator[Section]:
    yield from ()
