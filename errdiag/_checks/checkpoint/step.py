"""One save of a run."""

from __future__ import annotations

from typing import NamedTuple

from errdiag._checks.checkpoint.storage.entries import Entry


class Step(NamedTuple):
    entry: Entry
    number: int
    passed_over: str | None = None  # why a resume does not take it; follows its name
