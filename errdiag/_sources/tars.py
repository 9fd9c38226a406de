"""Finds a tar that ends early. `tarfile` takes any header that it cannot read for the end."""

from __future__ import annotations

import tarfile
from collections.abc import Callable
from typing import Any

from errdiag._core.failure import Failure
from errdiag._probes.import_hooks import when_imported
from errdiag._values.classes import has_base

_BLOCK, _RECORD = tarfile.BLOCKSIZE, tarfile.RECORDSIZE
_NEXT = tarfile.TarFile.next
_MOST_BYTES = 1 << 26  # to search after the end
_LARGEST_RECORD = 1 << 20


def watch_tars(report: Callable[[Failure, str | None], None]) -> None:
    """From now on, `report` gets each archive that is read to a false end, with its name."""

    def next_member(archive: Any) -> Any:
        is_under_way = not archive._loaded and archive.mode == "r"
        member = _NEXT(archive)
        if member is None and is_under_way:
            inner = getattr(archive.fileobj, "fileobj", None)
            source = getattr(inner, "fileobj", inner)
            try:
                if failure := _false_end(archive):
                    name = archive.name or getattr(source, "name", None)
                    report(failure, name if isinstance(name, str) else None)
            except Exception:  # training reads no further, but does learn of a failed command
                if has_base(source, "webdataset", "Pipe"):
                    raise
        return member

    tarfile.TarFile.next = next_member  # type: ignore[method-assign,assignment]
    when_imported("webdataset.gopen", lambda gopen: setattr(gopen.Pipe, "read", _read_pipe))


def _read_pipe(pipe: Any, size: int | None = -1) -> Any:
    """Raises a command's failure after its last byte.

    WebDataset raises it as soon as the command has exited, which may be at any row still in the
    pipe, or after the last.
    """
    data = pipe.stream.read(size)
    if size is None or size < 0 or (size and not data):
        pipe.wait_for_child()
    return data


def _false_end(archive: Any) -> Failure | None:
    stream, end = archive.fileobj, archive.offset
    if archive.ignore_zeros:
        return None
    if stream.tell() < end + _BLOCK:
        return _failure(f"the archive stops at byte {end:,} without its end mark", "cut")
    blank = 0
    while blank < _MOST_BYTES and (data := stream.read(_RECORD * 16)):
        if b"ustar" in data or (not blank and any(data[:_BLOCK])):
            return _failure(f"reading ends at byte {end:,}, and members after it are lost", "gap")
        blank += len(data)
    # Writers pad to a whole record, which has 10 KiB unless they were told otherwise.
    is_usual_size = (end + _BLOCK + blank) % _RECORD == 0
    if blank > _BLOCK + (_RECORD if is_usual_size else _LARGEST_RECORD):
        message = f"the archive is blank from byte {end:,} on, for more than its padding"
        return Failure("short-shard", message, kind="blank", severity="warning")
    return None


def _failure(message: str, kind: str) -> Failure:
    return Failure("short-shard", message, kind=kind)
