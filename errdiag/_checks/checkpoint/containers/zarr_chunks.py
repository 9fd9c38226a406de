"""Decodes zarr chunks for --deep.

A chunk is one device's whole shard, often gigabytes, and tensorstore holds all of one in memory.
So zstd, which every current writer uses, is streamed, and tensorstore decodes the rest.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import math
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from errdiag._checks.checkpoint.containers import ocdbt
from errdiag._checks.checkpoint.containers.zarr import Array, Extent, inner_ranges
from errdiag._checks.checkpoint.faults import Damage, require_within
from errdiag._checks.checkpoint.storage.entries import BLOCK, Entry
from errdiag._checks.checkpoint.storage.window import Window
from errdiag._checks.checkpoint.tensors import Shape, Span, item_size, row_of

if TYPE_CHECKING:
    from errdiag._checks.checkpoint.deep.reading import Reading

_LARGEST_WHOLE_CHUNK = 8 << 30


class ChunkJob(NamedTuple):
    file: Entry
    offset: int
    length: int
    value: Extent
    array: Array
    cell: Shape

    def run(self, reading: Reading) -> None:
        array, size = self.array, self.array.decoded_size
        where = _describe(array, self.cell)
        value, length = self.value, self.value.length
        read = value.reader(lambda offset, count: self._read_watching(reading, offset, count))
        if not _is_streamed(array):
            data = _decode_whole(array, read(0, length), where)
            reading.scan_stream([memoryview(data)], [Span(array.tensor, 0, len(data))])
            return
        for offset, stored in inner_ranges(array, value.reader(reading.read), length, where):
            if array.codec == "none" and value.inline is None and stored == size:
                row = row_of(array.inner or array.chunk)
                span = Span(array.tensor, self.offset + offset, size, row)
                reading.scan_raw(span, span.offset, size)
            elif stored or array.inner is None:
                blocks = _decode(array, Window(read, offset, stored, ahead=BLOCK), where)
                reading.scan_stream(blocks, [Span(array.tensor, 0, size)])

    def _read_watching(self, reading: Reading, offset: int, count: int) -> bytes:
        """Reads, and refuses a hole in compressed bytes, which often decodes to wrong values."""
        from errdiag._checks.checkpoint.deep.zeros import holes_in_compressed

        data = reading.read(offset, count)
        reading.on_read(len(data))
        if self.array.codec == "zstd" and (hole := next(holes_in_compressed(data, offset), None)):
            where = f"in the compressed bytes of {_describe(self.array, self.cell)}"
            text = f"has {len(hole):,} zero bytes at offset {hole.start:,}, {where}"
            raise Damage("zeroed-range", text, self.array.tensor.name)
        return data


class ArrayDigestJob(NamedTuple):
    """The SHA-256 of a whole array's bytes in C order. `file` is its metadata."""

    file: Entry
    offset: int
    length: int
    array: Array
    chunks: dict[Shape, Extent]
    expected: str

    def run(self, reading: Reading) -> None:
        digest = hashlib.sha256()
        try:
            for data in self._in_order():
                digest.update(data)
                reading.on_read(0)
        except Damage:
            return  # the job of that chunk reports it
        reading.on_read(self.length)
        if digest.hexdigest() != self.expected:
            name = self.array.tensor.name
            text = f"describes values of {name} that do not have the SHA-256 recorded at the save"
            raise Damage("checksum-mismatch", text, name)

    def _in_order(self) -> Iterator[memoryview]:
        """Yields the bytes in C order. Chunks side by side are open together, and read once."""
        shape, chunk = self.array.tensor.shape or (1,), self.array.chunk or (1,)
        axis = max((a for a in range(len(shape)) if chunk[a] != shape[a]), default=0)
        item = item_size(self.array.tensor.dtype)
        strides = [item * math.prod(chunk[a + 1 :]) for a in range(len(chunk))]
        cursors: dict[Shape, _Cursor] = {}
        for index in product(*map(range, shape[:axis])):
            if index and index[0] % chunk[0] == 0 and not any(index[1:]):
                cursors.clear()
            outer = tuple(i // size for i, size in zip(index, chunk, strict=False))
            start = sum(
                i % size * step for i, size, step in zip(index, chunk, strides, strict=False)
            )
            for number, first in enumerate(range(0, shape[axis], chunk[axis])):
                cell = (*outer, number, *[0] * len(shape))[: len(self.array.chunk)]
                cursor = cursors.pop(cell, None) or _Cursor(self._blocks(cell))
                yield from cursor.take(start, min(chunk[axis], shape[axis] - first) * strides[axis])
                if index:
                    cursors[cell] = cursor

    def _blocks(self, cell: Shape) -> Iterator[memoryview]:
        value, where = self.chunks[cell], _describe(self.array, cell)
        if _is_streamed(self.array) and self.array.inner is None:
            source = Window(value.reader(), 0, value.length)
            yield from _decode(self.array, source, where, BLOCK // 8)
        else:
            yield memoryview(_decode_whole(self.array, value.reader()(0, value.length), where))


class _Cursor:
    """Takes ranges, in rising order, out of a stream of blocks."""

    def __init__(self, blocks: Iterator[memoryview]) -> None:
        self._blocks = blocks
        self._block, self._start = memoryview(b""), 0

    def take(self, offset: int, length: int) -> Iterator[memoryview]:
        while length:
            while offset >= self._start + len(self._block):
                self._start += len(self._block)
                self._block = next(self._blocks)
            piece = self._block[offset - self._start :][:length]
            yield piece
            offset, length = offset + len(piece), length - len(piece)


def _describe(array: Array, cell: Shape) -> str:
    return f"chunk {array.key(cell)} of {array.tensor.name}"


def _is_streamed(array: Array) -> bool:
    return array.codec == "none" or (array.codec == "zstd" and _zstandard() is not None)


def _zstandard() -> Any:
    try:
        return importlib.import_module("zstandard")
    except ImportError:
        return None


def _decode(array: Array, source: Window, where: str, block: int = BLOCK) -> Iterator[memoryview]:
    name, left = array.tensor.name, array.decoded_size
    stream: Any = source
    failures: tuple[type[Exception], ...] = ()
    if array.codec == "zstd":
        zstandard = _zstandard()
        stream = zstandard.ZstdDecompressor().stream_reader(source, block, read_across_frames=True)
        failures = (zstandard.ZstdError,)
    try:
        while left:
            wanted, data = min(block, left), b""
            while len(data) < wanted and (more := stream.read(wanted - len(data))):
                data += more
            if len(data) < wanted:
                got, size = array.decoded_size - left + len(data), array.decoded_size
                text = f"is cut short: {where} decodes to {got:,} of {size:,} bytes"
                raise Damage("truncated", text, name)
            left -= wanted
            yield memoryview(data)
        if stream.read(1):
            raise Damage("corrupt", f"has more bytes than belong in {where}", name)
    except failures as error:
        raise Damage("corrupt", f"has bytes that do not decode in {where}: {error}", name) from None


def _decode_whole(array: Array, data: bytes, where: str) -> bytes:
    """Decodes a chunk with tensorstore, as an array of its own in memory."""
    size = math.prod(array.chunk) * item_size(array.tensor.dtype)
    require_within(_LARGEST_WHOLE_CHUNK, size, "has a chunk, in a codec that is not streamed,")
    is_version_2 = array.metadata["zarr_format"] == 2
    metadata = json.dumps({**array.metadata, "shape": array.chunk}).encode()
    first = array.key((0,) * len(array.chunk))
    store = ocdbt.memory_store({".zarray" if is_version_2 else "zarr.json": metadata, first: data})
    try:
        spec = {"driver": "zarr" if is_version_2 else "zarr3"}
        opened = ocdbt.import_tensorstore().open(spec, kvstore=store, read=True).result()
        return bytes(opened.read().result().tobytes())
    except ValueError as error:
        text = f"has bytes that do not decode in {where}: {ocdbt.plain_reason(error)}"
        raise Damage("corrupt", text, array.tensor.name) from None
