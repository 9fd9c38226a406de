"""The reading that formats leave for later. Jobs are plain data, so that Ray can carry them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from errdiag._checks.checkpoint.faults import Damage
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.tensors import Span

if TYPE_CHECKING:
    from errdiag._checks.checkpoint.deep.reading import Reading

TASK_BYTES = 32 << 20


class ReadJob(Protocol):
    """Reads `length` bytes at `offset` of `file`. It raises `Damage`, or tells `reading`."""

    @property
    def file(self) -> Entry: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...
    def run(self, reading: Reading) -> None: ...


class RawJob(NamedTuple):
    """Values that lie in the file as they are, with no checksum."""

    file: Entry
    offset: int
    length: int
    span: Span

    def run(self, reading: Reading) -> None:
        reading.scan_raw(self.span, self.offset, self.length)


class DigestJob(NamedTuple):
    """The SHA-256 of a whole file, which should be the one that `source` records, if any does."""

    file: Entry
    offset: int
    length: int
    expected: str | None = None
    source: str = ""
    from_writer: bool = False  # a manifest, in contrast, may have been made after the damage

    def run(self, reading: Reading) -> None:
        digest = hashlib.sha256()
        for block in reading.blocks(0, self.length):
            digest.update(block)
        reading.result.digests[self.file.path] = digest.hexdigest()
        if self.expected not in (None, digest.hexdigest()):
            text = f"does not have the SHA-256 that {self.source} records"
            raise Damage("checksum-mismatch", text)


def raw_jobs(file: Entry, spans: Iterable[Span]) -> Iterator[RawJob]:
    """Yields the jobs for `spans`. A large one is cut up, so that every thread has work."""
    for span in spans:
        for offset in range(span.offset, span.stop, TASK_BYTES):
            yield RawJob(file, offset, min(TASK_BYTES, span.stop - offset), span)
