"""Walks a sample once, for its layout and for any sign of a value that is not finite.

This runs for every sample, so a layout is plain nested tuples, cheap to build and to hash:

    a scalar      its type                        an image    (IMAGE, mode, size)
    an array      (ARRAY, dtype, shape)           a record    (RECORD, keys, layouts)
    a tuple       (POSITIONS, is_list, layouts)   a list      (ITEMS, kind, length, set of layouts)
    an object     (OBJECT, type, its attributes as a record or None, why it is not looked into)
"""

from __future__ import annotations

import cmath
import sys
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from math import isfinite
from typing import Any

from errdiag._values.arrays import (
    Library,
    as_numpy,
    dtype_of,
    is_inexact_dtype,
    library_of,
    shape_of,
)
from errdiag._values.children import PLAIN, SCALARS, Attributes, Unopened
from errdiag._values.classes import has_base
from errdiag._values.ownership import own_children
from errdiag._values.paths import ROOT, child_name

ARRAY, RECORD, POSITIONS, ITEMS, IMAGE, OBJECT = range(6)

_MOST_POSITIONS = 16  # a longer tuple is a list of like items
_MOST_KEYS = 256  # a larger mapping is data, and so are its keys
_DEEPEST = 32
_TOO_DEEP = "is nested too deeply"
_NUMBERS = frozenset({int, float, bool})

Layout = type | tuple[Any, ...]
_Handler = Callable[[Any, int], Layout]


class Walker:
    """`suspect` is set when the last sample needs the closer look that `leaves` gives."""

    def __init__(self) -> None:
        self.suspect = False
        self._handlers: dict[type, _Handler] = {float: self._float}
        self._inexact: dict[Any, bool] = {}
        self._open: set[int] = set()
        self._isfinite: Any = None  # NumPy's, once an array has brought it along

    def layout(self, value: Any, depth: int = 0) -> Layout:
        cls = type(value)
        if cls in PLAIN:
            return cls
        handler = self._handlers.get(cls) or self._learn(value)
        if depth < 4:
            return handler(value, depth + 1)
        if id(value) in self._open:  # it holds itself
            return OBJECT, cls.__name__, None, None
        if depth > _DEEPEST:
            return OBJECT, cls.__name__, None, _TOO_DEEP
        self._open.add(id(value))
        try:
            return handler(value, depth + 1)
        finally:
            self._open.discard(id(value))

    def _learn(self, value: Any) -> _Handler:
        handler: _Handler = self._container
        # Whether a DataFrame is a table or a matrix depends on its width, and not on its class.
        if not has_base(value, "pandas", "DataFrame") and (library := library_of(value)):
            is_bare = type(value).__name__ == "ndarray" or has_base(value, "numpy", "generic")
            handler = self._numpy if is_bare else lambda v, depth: self._array(v, depth, library)
        elif type(value) is dict:
            handler = self._dict
        elif type(value) in (tuple, list):
            handler = self._sequence
        elif has_base(value, "PIL", "Image"):
            handler = self._image
        elif isinstance(value, float | complex | Decimal):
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

    def _other_number(self, value: complex | Decimal, depth: int) -> Layout:
        if not (value.is_finite() if isinstance(value, Decimal) else cmath.isfinite(value)):
            self.suspect = True
        return float

    def _numpy(self, value: Any, depth: int) -> Layout:
        dtype = value.dtype
        inexact = self._inexact.get(dtype)
        if inexact:
            if 0 in self._isfinite(value).tobytes():  # faster than .all()
                self.suspect = True
        elif inexact is None:
            if dtype.hasobject or dtype.names:
                self.suspect = True  # rare enough for the slow walk
            elif dtype.kind not in "US":
                self._isfinite = sys.modules["numpy"].isfinite
                self._inexact[dtype] = is_inexact_dtype(dtype)
                return self._numpy(value, depth)
        return ARRAY, dtype, value.shape

    def _array(self, value: Any, depth: int, library: Library) -> Layout:
        if library == "torch" and not (value.is_floating_point() or value.is_complex()):
            return ARRAY, value.dtype, shape_of(value, library)
        values = as_numpy(value, library)
        if values is None:
            self.suspect = True
        else:
            self._numpy(values, depth)
        is_foreign = library == "other" and values is not None
        dtype = values.dtype if is_foreign else dtype_of(value, library)
        return type(None) if dtype is None else (ARRAY, dtype, shape_of(value, library))

    def _image(self, image: Any, depth: int) -> Layout:
        image.load()  # Image.open reads only the header
        self.suspect |= image.mode == "F"
        return IMAGE, image.mode, image.size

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
        children = own_children(value, is_sample=depth == 1)
        if children is None:
            if library := library_of(value):
                return self._array(value, depth, library)
            return OBJECT, type(value).__name__, None, None
        if isinstance(children, Unopened):
            return OBJECT, children.type_name, None, children.why
        if not isinstance(children, dict):
            return self._sequence(children, depth)
        record = self._dict(children, depth)
        if isinstance(children, Attributes) and not children.is_record:
            return OBJECT, children.type_name, record, None
        return record


def leaves(
    value: Any, name: str = ROOT, outer: tuple[int, ...] = (), *, with_keys: bool = False
) -> Iterator[tuple[str, object]]:
    """Every value that is no container, with the name that the schema has for its field.

    `with_keys` adds the keys that are data, which no field's name shows.
    """
    children = None if type(value) in SCALARS else own_children(value, is_sample=not outer)
    if children is None or isinstance(children, Unopened):
        yield name, value if children is None else children
        return
    if id(value) in outer:
        return
    if len(outer) > _DEEPEST:
        yield name, Unopened(type(value).__name__, _TOO_DEEP)
        return
    keyed: Any
    if not isinstance(children, dict):
        has_places = len(children) <= _MOST_POSITIONS and (type(children) is tuple or not outer)
        keyed = enumerate(children) if has_places else ((None, item) for item in children)
    elif len(children) <= _MOST_KEYS and has_named_keys(children):
        keyed = children.items()
    else:
        keyed = ((None, item) for item in (children.items() if with_keys else children.values()))
    for key, item in keyed:
        yield from leaves(item, child_name(name, key), (*outer, id(value)), with_keys=with_keys)


def has_named_keys(keys: Any) -> bool:
    """Numbers as keys, such as class ids, are data and not the names of fields."""
    return all(isinstance(key, str) for key in keys)
