"""Flax's msgpack: one map, whose leaves are arrays in an extension type. Their data is skipped."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from errdiag._checks.checkpoint import tensors
from errdiag._checks.checkpoint.deep.jobs import raw_jobs
from errdiag._checks.checkpoint.faults import ITEM_LIMIT, NESTING_LIMIT, Damage, OverLimit, too_deep
from errdiag._checks.checkpoint.formats.interface import Contents, Foreign
from errdiag._checks.checkpoint.storage import imposters
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.storage.window import Window
from errdiag._checks.checkpoint.tensors import BITS, Shape, Span, Tensor, as_shape, child_name
from errdiag._core.text import counted

_ARRAY, _COMPLEX, _SCALAR, _ORBAX_TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDER = "PLACEHOLDER://"
_LONGEST_STRING = 1 << 20  # that is kept
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# The kind of value that a type byte starts, and how many bytes hold its length or its number.
_SIZED = {
    **{0xC4 + power: ("bytes", 1 << power) for power in range(3)},
    **{0xC7 + power: ("extension", 1 << power) for power in range(3)},
    **{0xCA + power: ("other", 4 << power) for power in range(2)},
    **{0xCC + power: ("count", 1 << power) for power in range(4)},
    **{0xD0 + power: ("other", 1 << power) for power in range(4)},
    **{0xD9 + power: ("string", 1 << power) for power in range(3)},
    **{0xDC + power: ("list", 2 << power) for power in range(2)},
    **{0xDE + power: ("map", 2 << power) for power in range(2)},
}


class _Bytes(NamedTuple):
    offset: int
    length: int


class _Array(NamedTuple):
    dtype: str
    shape: Shape
    data: _Bytes


def read(file: Entry) -> Contents:
    """Parses the tree. `data` lists the arrays that an old Orbax left to files of their own."""
    head = file.read(0, 8)
    if other := imposters.other_format(head):
        raise Foreign(f"is {other}, not msgpack")
    if not head or not (0x80 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF)):
        raise Damage("corrupt", "is not a Flax checkpoint: it does not start with a msgpack map")
    parser = _Parser(Window(file.read, 0, file.size))
    tree = parser.value("", 0)
    if extra := file.size - parser.window.tell():
        raise Damage("corrupt", f"has {counted(extra, 'byte')} after its end, which Flax rejects")
    spans: list[Span] = []
    placeholders = []
    for name, leaf in _leaves(tree, ""):
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
            placeholders.append(leaf.removeprefix(_PLACEHOLDER))
        elif isinstance(leaf, _Array):
            tensor = Tensor(file.path, name, leaf.dtype, leaf.shape)
            spans.append(Span(tensor, *leaf.data, tensors.row_of(leaf.shape)))
        elif isinstance(leaf, dict):
            spans += _chunked(file, name, leaf)
    found = list(dict.fromkeys(span.tensor for span in spans))
    return Contents("Flax msgpack", found, raw_jobs(file, spans), data=placeholders)


def _leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    if type(tree) is list or (isinstance(tree, dict) and _CHUNKED not in tree):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(value, child_name(name, key))
    else:
        yield name, tree


def _chunked(file: Entry, name: str, leaf: dict[str, Any]) -> list[Span]:
    sizes, chunks = (_numbered(leaf.get(key)) for key in ("shape", "chunks"))
    shape = as_shape(sizes)
    if shape is None or not chunks or not all(isinstance(chunk, _Array) for chunk in chunks):
        raise Damage("corrupt", f"has no valid shape and pieces for {name}", name)
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise Damage(
            "corrupt", f"has pieces of {name} that do not make {tensors.show(shape)}", name
        )
    return [Span(Tensor(file.path, name, chunk.dtype, shape), *chunk.data) for chunk in chunks]


def _numbered(items: Any) -> list[Any] | None:
    """The items of a tuple, which Flax stores as a map with the keys "0", "1" and so on."""
    return [items.get(str(n)) for n in range(len(items))] if isinstance(items, dict) else None


class _Parser:
    def __init__(self, window: Window) -> None:
        self.window = window
        self._values = 0
        self._last_array: str | None = None

    def value(self, name: str, depth: int) -> Any:
        """The next value. Numbers other than counts are of no interest, and come back as None."""
        self._values += 1
        if depth > NESTING_LIMIT:
            raise too_deep()
        if self._values > ITEM_LIMIT:
            raise OverLimit("has a msgpack tree", ITEM_LIMIT, "value")
        kind, number = self._header(name)
        if kind == "map":
            keys = (self._key(name, depth) for _ in range(number))
            return {key: self.value(child_name(name, key), depth + 1) for key in keys}
        if kind == "list":
            self._require(number, name)
            return [self.value(name, depth + 1) for _ in range(number)]
        if kind == "extension":
            return self._extension(name, number, depth)
        if kind == "string" and number <= _LONGEST_STRING:
            try:
                return self._take(number, name).decode()
            except UnicodeDecodeError:
                raise self._corrupt("a string that is not UTF-8") from None
        if kind in ("string", "bytes"):
            return self._skip(number, name)
        return number if kind == "count" else _CONSTANTS.get(number) if kind == "constant" else None

    def _header(self, name: str) -> tuple[str, int]:
        code = self._take(1, name)[0]
        if code in _SIZED:
            kind, width = _SIZED[code]
            return kind, int.from_bytes(self._take(width, name), "big")
        for kind, first, last in (("count", 0, 0x7F), ("map", 0x80, 0x8F), ("list", 0x90, 0x9F)):
            if first <= code <= last:
                return kind, code - first
        if 0xA0 <= code <= 0xBF:
            return "string", code - 0xA0
        if 0xD4 <= code <= 0xD8:
            return "extension", 1 << code - 0xD4
        if code == 0xC1:
            raise self._corrupt("a byte that msgpack never uses")
        return "constant", code

    def _key(self, name: str, depth: int) -> str:
        key = self.value(name, depth + 1)
        if not isinstance(key, str):
            what = "zeros in place of a key" if key == 0 else "a key that is no string"
            raise self._corrupt(what)
        return key

    def _extension(self, name: str, length: int, depth: int) -> Any:
        code = self._take(1, name)[0]
        self._require(length, name)
        stop = self.window.tell() + length
        if code not in (_ARRAY, _COMPLEX, _SCALAR, _ORBAX_TUPLE):
            raise self._corrupt(f"the unknown extension type {code}")
        inner = self.value(name, depth + 1)
        if self.window.tell() != stop or type(inner) is not list:
            raise self._corrupt(f"a malformed value for {name}")
        if code in (_COMPLEX, _ORBAX_TUPLE):
            return inner
        sizes, dtype, data = inner if len(inner) == 3 else (None, None, None)
        shape = as_shape(sizes)
        if shape is None or not isinstance(dtype, str) or not isinstance(data, _Bytes):
            raise self._corrupt(f"a malformed array for {name}")
        if dtype not in BITS and not dtype.startswith(("datetime64", "timedelta64", "float128")):
            raise Damage("corrupt", f"gives {name} the unknown dtype {dtype!r}", name)
        if dtype in BITS and math.prod(shape) * tensors.item_size(dtype) != data.length:
            text = f"gives {name} {data.length:,} bytes, which is not the size of {dtype}"
            raise Damage("corrupt", f"{text} {tensors.show(shape)}", name)
        self._last_array = name
        return _Array(dtype, shape, data)

    def _take(self, count: int, name: str) -> bytes:
        self._require(count, name)
        return self.window.read(count)

    def _skip(self, count: int, name: str) -> _Bytes:
        self._require(count, name)
        return _Bytes(self.window.seek(count, 1) - count, count)

    def _require(self, count: int, name: str) -> None:
        if (lacking := self.window.tell() + count - self.window.size) > 0:
            where = f", inside {name}" if name else ""
            text = f"is cut short by at least {counted(lacking, 'byte')}{where}"
            raise Damage("truncated", text, name or None)

    def _corrupt(self, what: str) -> Damage:
        after = f", after {self._last_array}" if self._last_array else ""
        text = f"has {what} near offset {self.window.tell():,}{after}"
        return Damage("corrupt", text, self._last_array)
