"""Walks a sample once, for its layout and for any sign of a value that is not finite.

This runs for every sample, so a layout is plain nested tuples, cheap to build and to hash:

    a scalar      its type                        an image    (IMAGE, mode, size)
    an array      (ARRAY, dtype, shape)           a record    (RECORD, keys, layouts)
    a tuple       (POSITIONS, is_list, layouts)   a list      (ITEMS, kind, length, set of layouts)
"""

from __future__ import annotations

import array
import cmath
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from math import isfinite
from types import SimpleNamespace
from typing import Any

from errdiag._scan.schema import ROOT, child_name
from errdiag._scan.worker.arrays import as_numpy, is_inexact, library_of
from errdiag._scan.worker.discovery import has_base

ARRAY, RECORD, POSITIONS, ITEMS, IMAGE, OBJECT = range(6)
PLAIN = frozenset({int, bool, str, bytes, type(None)})

_MOST_POSITIONS = 16  # a longer tuple is a list of like items
_MOST_KEYS = 256  # a larger mapping is data, and so are its keys
_DEEPEST = 32
_NUMBERS = frozenset({int, float, bool})

Layout = type | tuple[Any, ...]
_Handler = Callable[[Any, int], Layout]


class Walker:
    """`suspect` is set when the last sample may hold NaN or infinity; `leaves` finds where."""

    def __init__(self) -> None:
        self.suspect = False
        self._handlers: dict[type, _Handler] = {float: self._float}
        self._inexact: dict[Any, bool] = {}
        self._open: set[int] = set()

    def layout(self, value: Any, depth: int = 0) -> Layout:
        cls = type(value)
        if cls in PLAIN:
            return cls
        handler = self._handlers.get(cls) or self._learn(value)
        if depth < 4:
            return handler(value, depth + 1)
        if depth > _DEEPEST or id(value) in self._open:  # it holds itself
            return OBJECT, cls.__name__
        self._open.add(id(value))
        try:
            return handler(value, depth + 1)
        finally:
            self._open.discard(id(value))

    def _learn(self, value: Any) -> _Handler:
        handler: _Handler = self._container
        if library := library_of(value):
            self._isfinite = sys.modules["numpy"].isfinite if "numpy" in sys.modules else None
            is_bare = type(value).__name__ == "ndarray" or has_base(value, "numpy", "generic")
            handler = self._numpy if is_bare else lambda v, depth: self._array(v, depth, library)
        elif type(value) is dict:
            handler = self._dict
        elif type(value) in (tuple, list):
            handler = self._sequence
        elif has_base(value, "PIL", "Image"):
            handler = _decode_image
        elif isinstance(value, float | complex):
            handler = self._other_number
        elif base := next((b for b in (bool, int, str, bytes) if isinstance(value, b)), None):
            handler = lambda v, depth: base  # noqa: E731
        if len(self._handlers) < 1000:  # some datasets make a new class for every sample
            self._handlers[type(value)] = handler
        return handler

    def _float(self, value: float, depth: int) -> Layout:
        if not isfinite(value):
            self.suspect = True
        return float

    def _other_number(self, value: complex, depth: int) -> Layout:
        if not cmath.isfinite(value):
            self.suspect = True
        return float

    def _numpy(self, value: Any, depth: int) -> Layout:
        dtype = value.dtype
        inexact = self._inexact.get(dtype)
        if inexact:
            if 0 in self._isfinite(value).tobytes():  # type: ignore[misc]  # faster than .all()
                self.suspect = True
        elif inexact is None:
            if dtype.hasobject or dtype.names:
                self.suspect = True  # rare enough for the slow walk
            elif dtype.kind not in "US":
                self._inexact[dtype] = is_inexact(dtype)
                return self._numpy(value, depth)
        return ARRAY, dtype, value.shape

    def _array(self, value: Any, depth: int, library: str) -> Layout:
        if library == "torch" and not (value.is_floating_point() or value.is_complex()):
            return ARRAY, value.dtype, _shape(value)
        if self._isfinite is None:  # torch runs without NumPy
            import numpy as np

            self._isfinite = np.isfinite
        values = as_numpy(value, library)
        if values is not None:
            self._numpy(values, depth)
        is_foreign = library == "other" and values is not None
        return ARRAY, values.dtype if is_foreign else getattr(value, "dtype", ""), _shape(value)

    def _dict(self, value: Mapping[Any, Any], depth: int) -> Layout:
        if len(value) > _MOST_KEYS:
            return self._items("a mapping", list(value.values()), depth)
        layout = self.layout
        return RECORD, tuple(value), tuple([layout(item, depth) for item in value.values()])

    def _sequence(self, value: Any, depth: int) -> Layout:
        is_list = type(value) is list
        if len(value) > _MOST_POSITIONS or (is_list and depth > 1):
            return self._items("a list", value, depth)
        layout = self.layout
        return POSITIONS, is_list, tuple([layout(item, depth) for item in value])

    def _items(self, kind: str, items: Any, depth: int) -> Layout:
        types = frozenset(map(type, items))
        if types <= PLAIN:
            return ITEMS, kind, len(items), types
        if types <= _NUMBERS:
            try:
                self.suspect |= not isfinite(sum(items))
            except OverflowError:
                self.suspect = True
            return ITEMS, kind, len(items), types
        return ITEMS, kind, len(items), frozenset([self.layout(item, depth) for item in items])

    def _container(self, value: Any, depth: int) -> Layout:
        plain = _as_plain_container(value)
        if plain is None:
            return OBJECT, type(value).__name__
        return self._dict(plain, depth) if isinstance(plain, dict) else self._sequence(plain, depth)


def leaves(
    value: Any, name: str = ROOT, outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, object]]:
    """Every value that is no container, with the name that the schema has for its field."""
    plain = None if type(value) in PLAIN or type(value) is float else _as_plain_container(value)
    if plain is None:
        yield name, value
        return
    if id(value) in outer or len(outer) > _DEEPEST:
        return
    keyed: Any = ((None, item) for item in (plain.values() if isinstance(plain, dict) else plain))
    if isinstance(plain, dict):
        if len(plain) <= _MOST_KEYS and has_named_keys(plain):
            keyed = plain.items()
    elif len(plain) <= _MOST_POSITIONS and (isinstance(plain, tuple) or not outer):
        keyed = enumerate(plain)
    for key, item in keyed:
        yield from leaves(item, child_name(name, key), (*outer, id(value)))


def has_named_keys(keys: Any) -> bool:
    """Numbers as keys, such as class ids, are data and not the names of fields."""
    return all(isinstance(key, str) for key in keys)


def _as_plain_container(value: Any) -> dict[Any, Any] | list[Any] | tuple[Any, ...] | None:
    cls = type(value)
    if cls in (dict, list, tuple):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None)
        return dict(zip(names, value, strict=False)) if names else tuple(value)
    if isinstance(value, list | set | frozenset | deque | array.array):
        return list(value)
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        fields = getattr(cls, "__attrs_attrs__", None) or dataclasses.fields(cls)
        return {field.name: getattr(value, field.name, None) for field in fields}
    if isinstance(value, SimpleNamespace) or has_base(value, "pydantic", "BaseModel"):
        return dict(vars(value))
    if has_base(value, "torch_geometric") and hasattr(value, "to_dict"):
        return dict(value.to_dict())
    return None


def _decode_image(image: Any, depth: int) -> Layout:
    image.load()  # Image.open reads only the header
    return IMAGE, image.mode, image.size


def _shape(value: Any) -> tuple[int, ...]:
    if getattr(value, "is_nested", False):
        return (value.size(0),)
    return tuple(value.shape)
