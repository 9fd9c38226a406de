"""What the reader of a file format gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from errdiag._checks.checkpoint.deep.jobs import Job
from errdiag._checks.checkpoint.faults import Fault
from errdiag._checks.checkpoint.tensors import Tensor


class Contents(NamedTuple):
    format: str
    tensors: list[Tensor]
    jobs: Callable[[], Iterable[Job]]  # called only for --deep
    has_checksums: bool = False
    faults: Sequence[Fault] = ()
    data: Any = None  # what else the file says, for the folder formats that know it


class Foreign(Exception):
    """Raised by a reader for a healthy file that is no checkpoint of its format."""
