"""The zip container of torch.save, as a whole file or as one slice of a DCP data file."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from errdiag._checks.checkpoint.containers import torch_tensors
from errdiag._checks.checkpoint.containers.pickled_arrays import ArrayJob, UnreadJob, array_jobs
from errdiag._checks.checkpoint.containers.pickles import Stream, Unpickled, unpickle
from errdiag._checks.checkpoint.containers.torch_tensors import View, storage_of
from errdiag._checks.checkpoint.faults import HEADER_LIMIT, PICKLE_LIMIT, Damage, require_within
from errdiag._checks.checkpoint.formats.interface import Foreign
from errdiag._checks.checkpoint.storage.entries import BLOCK, Entry
from errdiag._checks.checkpoint.storage.window import ReadRange, Window
from errdiag._checks.checkpoint.tensors import Span
from errdiag._core.text import counted

if TYPE_CHECKING:
    from errdiag._checks.checkpoint.deep.reading import Reading

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = 30
_DIRECTORY_ENTRY = struct.Struct("<28xHHHH2xI4x")  # three lengths, the disk, the attributes
_IS_FOLDER = 0x10
_END_RECORDS = 98  # the bytes of the zip64 end record, its locator, and the plain end record
_ZIP64_FIELDS = 44  # the length that a zip64 end record gives for itself
_ENCRYPTED_OR_PATCHED = 0x2061
_PICKLE_IN_MEMORY = 16 << 20
# All that is written when a save fails before its pickle.
_TRAILER = {"version", "byteorder", ".data/version", ".data/serialization_id"}
_INTERRUPTED = (
    "An exception or Ctrl-C during torch.save still closes the zip. Resume from an earlier step, "
    "and save to a temporary name that you rename afterwards."
)


class Record(NamedTuple):
    name: str  # without the top folder
    header: int  # the offset, in the file, of its local header
    stored: int
    size: int
    crc: int  # 0 if checksums were turned off
    is_deflated: bool


class Archive(NamedTuple):
    records: dict[str, Record]
    pickle: Unpickled
    views: list[View]
    big_endian: bool
    pickle_start: int | None  # in the file; None if the pickle is deflated


class RecordJob(NamedTuple):
    """Verifies a record and scans its values. `spans` count from the start of its data."""

    file: Entry
    offset: int
    length: int
    record: Record
    spans: Sequence[Span]

    def run(self, reading: Reading) -> None:
        record = self.record
        name = self.spans[0].tensor.name if self.spans else None
        start = data_offset(reading.read, record, name)
        if start + record.stored > self.file.size:
            raise Damage("corrupt", f"has a record, {record.name}, that runs past its end", name)
        if not record.crc and not record.is_deflated:
            for span in self.spans:
                placed = span._replace(offset=start + span.offset)
                reading.scan_raw(placed, placed.offset, placed.length)
            return
        blocks = reading.blocks(start, record.stored)
        reading.scan_stream(_verified(blocks, record, name), self.spans)


def open_archive(read: ReadRange, start: int, size: int, part: str) -> Archive:
    records = read_directory(read, start, size)
    if "data.pkl" not in records:
        if records.keys() <= _TRAILER:
            raise Damage("truncated", "is a zip with no data.pkl in it", hint=_INTERRUPTED)
        if "data/0" in records or ".format_version" in records:
            raise Damage("corrupt", "is a zip with no data.pkl in it")
        raise Foreign("is a zip archive that torch.save did not write")
    pickle, pickle_start = _read_pickle(read, records["data.pkl"])
    views = torch_tensors.find_views(pickle.value, part)
    _check_storages(records, pickle, views)
    if not records.keys() & {"version", ".data/version"}:
        raise Damage("corrupt", "is a zip with no version record in it")
    big_endian = "byteorder" in records and records["byteorder"].size == len("big")
    return Archive(records, pickle, views, big_endian, pickle_start)


def record_jobs(file: Entry, archive: Archive) -> Iterator[RecordJob | ArrayJob | UnreadJob]:
    spans = torch_tensors.spans_by_storage(archive.views, archive.big_endian)
    for record in sorted(archive.records.values(), key=lambda record: record.header):
        mine = spans.get(record.name[5:], []) if record.name.startswith("data/") else []
        yield RecordJob(file, record.header, record.stored, record, mine)
    yield from array_jobs(file, archive.pickle, archive.pickle_start)


def data_offset(read: ReadRange, record: Record, tensor: str | None = None) -> int:
    header = read(record.header, _LOCAL_HEADER)
    if len(header) < _LOCAL_HEADER or not header.startswith(MAGIC):
        text = f"has no zip header at offset {record.header:,}, where {_what(record, tensor)}"
        raise Damage("corrupt", f"{text} starts", tensor)
    lengths: tuple[int, int] = struct.unpack("<HH", header[26:])
    return record.header + _LOCAL_HEADER + sum(lengths)


def read_directory(read: ReadRange, start: int, size: int) -> dict[str, Record]:
    failures: list[OSError] = []

    def read_noting_failure(offset: int, length: int) -> bytes:
        try:
            return read(offset, length)
        except OSError as error:  # which zipfile would report as "not a zip file"
            failures.append(error)
            raise

    window: Any = Window(read_noting_failure, start, size)
    try:
        directory = zipfile.ZipFile(window)
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OSError) as error:
        if failures:
            raise failures[0] from None
        if "not a zip file" in str(error):
            text = f"is cut short: it ends after {counted(size, 'byte')} with no zip directory"
            raise Damage("truncated", text) from None
        raise Damage("corrupt", f"has a broken zip directory: {error}") from None
    entries = directory.infolist()
    if not _entries_agree(window, directory.start_dir, entries):
        raise Damage("corrupt", "has a broken zip directory: torch cannot read one of its entries")
    window.seek(tail_offset := max(size - _END_RECORDS, 0))
    if not _end_records_agree(window.read(), tail_offset, len(entries)):
        raise Damage("corrupt", "has a broken zip directory: its end record does not fit it")
    members = [entry for entry in entries if not entry.filename.endswith("/")]
    top = members[0].filename.partition("/")[0] + "/" if members else ""
    if not all(member.filename.startswith(top) for member in members):
        if any(member.filename.endswith(("data.pkl", "/byteorder")) for member in members):
            raise Damage("corrupt", "is a zip whose records are not all in one top folder")
        raise Foreign("is a zip archive that torch.save did not write")
    records = (_record(member, top, start, size) for member in members)
    return {record.name: record for record in records}


def _entries_agree(window: Window, offset: int, entries: list[zipfile.ZipInfo]) -> bool:
    """Whether torch takes each entry's lengths, disk and attributes, which zipfile ignores."""
    for entry in entries:
        window.seek(offset)
        *lengths, disk, attributes = _DIRECTORY_ENTRY.unpack(window.read(_DIRECTORY_ENTRY.size))
        if disk > 1 or (attributes & _IS_FOLDER and not entry.filename.endswith("/")):
            return False
        offset += _DIRECTORY_ENTRY.size + sum(lengths)
    window.seek(offset)
    return window.read(4) in (b"PK\x06\x06", b"PK\x05\x06")


def _end_records_agree(tail: bytes, offset: int, entries: int) -> bool:
    """Whether torch takes the disk numbers, counts and zip64 locator, which zipfile may skip."""
    if len(tail) < _END_RECORDS or not tail[-22:].startswith(b"PK\x05\x06"):
        return True  # a comment or other bytes follow them
    if tail.startswith(b"PK\x06\x06"):
        length, *fields = struct.unpack_from("<4xQ4xIIQQ20xIQI", tail)
        return bool(length >= _ZIP64_FIELDS and fields == [0, 0, entries, entries, 0, offset, 1])
    return entries >= 0xFFFF or struct.unpack("<HHHH", tail[-18:-10]) == (0, 0, entries, entries)


def _record(member: zipfile.ZipInfo, top: str, start: int, size: int) -> Record:
    is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
    is_stored = member.compress_type == 0 and member.compress_size == member.file_size
    fits = 0 <= member.header_offset <= size - member.compress_size - _LOCAL_HEADER
    if not (is_deflated or is_stored) or not fits or member.flag_bits & _ENCRYPTED_OR_PATCHED:
        raise Damage("corrupt", f"has a zip entry that torch cannot read: {member.filename}")
    name, header = member.filename.removeprefix(top), start + member.header_offset
    return Record(name, header, member.compress_size, member.file_size, member.CRC, is_deflated)


def _read_pickle(read: ReadRange, record: Record) -> tuple[Unpickled, int | None]:
    require_within(PICKLE_LIMIT, record.size, "has a pickle")
    start = data_offset(read, record)
    stream: Stream
    if record.is_deflated:
        require_within(HEADER_LIMIT, max(record.size, record.stored), "has a compressed pickle")
    if record.is_deflated or record.size <= _PICKLE_IN_MEMORY:
        blocks = _verified([memoryview(read(start, record.stored))], record, None)
        stream = io.BytesIO(b"".join(blocks))
    else:
        stream = Window(read, start, record.size)
    return unpickle(stream, record.size), None if record.is_deflated else start


def _check_storages(records: dict[str, Record], pickle: Unpickled, views: list[View]) -> None:
    names = {view.storage.key: view.tensor.name for view in reversed(views) if view.storage}
    storages = {found.key: found for found in map(storage_of, pickle.references) if found}
    if absent := [key for key in storages if f"data/{key}" not in records]:
        name = names.get(absent[0])
        text = f"lacks the data of {len(absent):,} of its {counted(len(storages), 'storage')}"
        raise Damage("truncated", text + (f", from {name} on" if name else ""), name, _INTERRUPTED)
    for storage in filter(None, (*storages.values(), *(view.storage for view in views))):
        record, name = records[f"data/{storage.key}"], names.get(storage.key)
        if record.size != storage.size:
            text = f"has {record.size:,} bytes for {_what(record, name)}, not {storage.size:,}"
            raise Damage("corrupt", text, name)


def _verified(
    blocks: Iterable[memoryview], record: Record, tensor: str | None
) -> Iterator[memoryview]:
    crc = size = 0
    try:
        for block in _inflated(blocks) if record.is_deflated else blocks:
            crc, size = zlib.crc32(block, crc), size + len(block)
            if size > record.size:
                break
            yield block
    except zlib.error:
        size = -1
    if size != record.size:
        raise Damage("corrupt", f"has data that does not inflate: {_what(record, tensor)}", tensor)
    if record.crc and crc != record.crc:
        raise Damage("checksum-mismatch", f"fails the CRC-32 of {_what(record, tensor)}", tensor)


def _inflated(blocks: Iterable[memoryview]) -> Iterator[memoryview]:
    """Inflates into full blocks, so that none ends inside an element."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    held = b""
    for block in blocks:
        pending = bytes(block)
        while not inflater.eof:
            held += inflater.decompress(pending, BLOCK - len(held))
            pending = inflater.unconsumed_tail
            if len(held) < BLOCK:
                break
            yield memoryview(held)
            held = b""
    if held:
        yield memoryview(held)


def _what(record: Record, tensor: str | None) -> str:
    return tensor or f"the record {record.name}"
