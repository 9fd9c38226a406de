"""Enters the layouts that `walk` found into a `Schema`."""

from __future__ import annotations

import itertools
import json
from typing import Any

from errdiag._checks.dataset.schema import DTYPE, KEYS, KIND, MODE, NONE, SIZE, Schema
from errdiag._core.ranges import IndexSet
from errdiag._core.text import encodable
from errdiag._values.arrays import dtype_name
from errdiag._values.children import Unopened
from errdiag._values.paths import ROOT, child_name
from errdiag._values.walk import ARRAY, IMAGE, ITEMS, POSITIONS, RECORD, has_named_keys

# JSON makes 5 an int and 5.5 a float, and they stack all the same.
_SCALARS = {int: "a number", float: "a number", bool: "a number", str: "text", bytes: "bytes"}


class LayoutRecorder:
    """Notes one layout for the samples that have it. Sizes matter only if they must stack."""

    def __init__(self, schema: Schema, indices: IndexSet, *, stacks: bool) -> None:
        self._schema = schema
        self._indices = indices
        self._stacks = stacks
        self.unopened: list[tuple[str, Unopened]] = []  # by field

    def record(self, layout: Any, name: str = ROOT) -> None:
        name = encodable(name)
        if isinstance(layout, type):
            kind = _SCALARS.get(layout)
            self._note(
                name, kind, shown=layout.__name__ if kind else NONE, size=None if kind else NONE
            )
        elif layout[0] == ARRAY:
            self._array(name, *layout[1:])
        elif layout[0] == RECORD:
            self._record(name, *layout[1:])
        elif layout[0] == POSITIONS:
            self._positions(name, *layout[1:])
        elif layout[0] == ITEMS:
            self._items(name, *layout[1:])
        elif layout[0] == IMAGE:
            shape = layout[2][::-1]
            self._note(name, "an image", shown=f"image {layout[1]}", shape=shape, size="an image")
            self._schema.field(name).note(MODE, layout[1], self._indices)
        else:
            self._object(name, *layout[1:])

    def _object(self, name: str, type_name: str, attributes: Any, why: str | None) -> None:
        """Which attributes it has is not judged: many are set only once they are needed."""
        self._note(name, "an object", shown=type_name, size="an object")
        if why:
            self.unopened.append((name, Unopened(type_name, why)))
        if attributes is None:
            return
        stacks, self._stacks = self._stacks, False  # the object is what cannot be stacked
        keys = attributes[1] if attributes[0] == RECORD else itertools.repeat(None)
        for key, layout in zip(keys, attributes[-1], strict=False):
            self.record(layout, child_name(name, key))
        self._stacks = stacks

    def _array(self, name: str, dtype: Any, shape: tuple[int, ...]) -> None:
        shown = dtype_name(dtype)
        scalar = {"str": "text", "bytes": "bytes"}.get(shown, "a number")
        kind = f"an array of rank {len(shape)}" if shape else scalar
        self._note(name, kind, shown=shown, shape=shape, size=f"shape {shape}" if shape else None)
        self._schema.field(name).note(DTYPE, shown, self._indices)

    def _record(self, name: str, keys: tuple[Any, ...], layouts: tuple[Any, ...]) -> None:
        if not has_named_keys(keys):
            self._items(name, "a mapping", len(keys), layouts)
            return
        self._note(name, "a mapping")
        self._schema.field(name).note(KEYS, json.dumps(sorted(keys)), self._indices)
        for key, layout in zip(keys, layouts, strict=True):
            self.record(layout, child_name(name, key))

    def _positions(self, name: str, is_list: bool, layouts: tuple[Any, ...]) -> None:
        kinds = {_coarse(layout) for layout in layouts} - {None}
        only_scalars = len(kinds) <= 1 and all(isinstance(layout, type) for layout in layouts)
        if is_list and only_scalars:
            self._items(name, "a list", len(layouts), layouts)
            return
        self._note(name, "a list", size=f"length {len(layouts)}")
        # `x, y = sample` needs a fixed length; a run of like items may have any.
        if name == ROOT and (len(kinds) > 1 or not (is_list or only_scalars)):
            self._schema.field(name).note(KEYS, f"length {len(layouts)}", self._indices)
        for position, layout in enumerate(layouts):
            self.record(layout, child_name(name, position))

    def _items(self, name: str, kind: str, length: int, layouts: Any) -> None:
        shown = kind.removeprefix("a ")
        self._note(name, kind, shown=shown, shape=(length,), size=f"length {length}")
        for layout in layouts:
            self.record(layout, child_name(name, None))

    def _note(
        self,
        name: str,
        kind: str | None,
        *,
        shown: str | None = None,
        shape: tuple[int, ...] = (),
        size: str | None = None,
    ) -> None:
        field = self._schema.field(name)
        if kind:
            field.note(KIND, kind, self._indices)
        if shown and len(field.types) < 100:
            field.types.add(shown)
        if shape:
            field.widen([(int(extent), int(extent)) for extent in shape])
        if size and self._stacks:
            field.note(SIZE, size, self._indices)


def _coarse(layout: Any) -> object:
    return _SCALARS.get(layout) if isinstance(layout, type) else layout[0]
