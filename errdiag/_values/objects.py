"""Walks whatever holds a model: pytrees, torch modules, optimizers, NNX graphs, any trainer."""

from __future__ import annotations

import enum
import io
import logging
import math
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from errdiag._values.arrays import is_inexact, is_lazy, is_reference, kind_of
from errdiag._values.classes import is_user_class, package_of
from errdiag._values.members import (
    COLLECTIONS,
    attributes_of,
    collection_base,
    items_of,
    members_of,
    per_class,
    slots_of,
)
from errdiag._values.paths import child_name, item_name

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type})
_OFTEN_EMPTY = frozenset({dict, OrderedDict})  # a torch module has a dozen tables of hooks

_DEEPEST_RECURSION = 50
_LONGEST_WALKED = 256  # plain records
_MOST_SCALARS = 1024  # of a table; each may be a round trip to the device
_MODEL_PACKAGES = ("torch.nn.", "torch.optim.", "torch.amp.", "flax.", "equinox.")
_PLAIN_HOLDERS = ("types.SimpleNamespace", "argparse.Namespace", "collections.UserDict")
_NEVER_STATE = ("torch.utils.data.", "datasets.", "grain.", "jax.", "jaxlib.", "pandas.")
_STAND_INS = "errdiag._nan.for_jax.hooks."  # for jitted functions
_FIXED = (type, BaseException, str, int, float, set, frozenset, enum.Enum, np.ndarray, np.generic)
_PLUMBING = (ModuleType, io.IOBase, logging.Filterer, threading.Thread)
# Attributes that frameworks keep their members in, and that nobody writes in a path.
_NOT_IN_PATHS = frozenset(
    {"_modules", "_parameters", "_buffers", "_raw_value", "raw_value", "_dict", "_mapping"}
)

# "model" is the user's own or a framework's building block, and "library" any other object.
HolderKind = Literal["collection", "model", "library"]


class Leaf(NamedTuple):
    """An array or a Python float, and how the user's code would reach it."""

    path: str
    value: Any


def holder_kind(value: Any) -> HolderKind | None:
    """None unless `value` is something to look inside. Loggers, files and loaders are not."""
    return _kind_of_class(type(value))


def is_table(value: Any) -> bool:
    """A long run of plain records, such as past losses or a vocabulary. It is read in bulk."""
    base = collection_base(type(value))
    if base is None or base.__len__(value) <= _LONGEST_WALKED:
        return False
    return all(map(_is_record, _samples(members_of(value))))


class Walk:
    """Visits each array and each holder once, however many names it has and however deep it lies.

    A library's objects wait until the models are done, so that a weight gets its plainest name.
    """

    def __init__(self, left_out: Container[int] = (), *, in_bulk: bool = True) -> None:
        self.leaves: list[Leaf] = []
        self.holders: dict[int, Any] = {}
        self.tables: set[int] = set()  # those with numbers that could be NaN
        self.partly_read: list[str] = []
        self.sentinels: set[str] = set()  # a library's Python infinities: "never", "no best yet"
        self._is_in_a_library = False
        self._left_out, self._in_bulk = left_out, in_bulk
        self._paths: dict[int, str] = {}  # of the arrays
        self._parents: defaultdict[int, list[int]] = defaultdict(list)
        self._with_arrays: set[int] = set()
        self._waiting: deque[tuple[Any, str, bool]] = deque()

    def visit(self, value: Any, path: str) -> None:
        self._is_in_a_library = False
        self._meet(value, path, 0, 0)
        while self._waiting:
            holder, path, self._is_in_a_library = self._waiting.popleft()
            self._enter(holder, path, 0)

    def take(self, leaves: list[Leaf]) -> None:
        """Arrays that need no visit."""
        self.leaves += leaves
        self._with_arrays.update([id(leaf.value) for leaf in leaves])

    def has_array(self, value: Any) -> bool:
        """Whether a value that was visited is an array, or leads to one."""
        return id(value) in self._with_arrays

    def _meet(self, value: Any, path: str, parent: int, depth: int) -> None:
        cls, key = type(value), id(value)
        if cls in ATOMS:
            if cls is float or cls is complex:
                self.leaves.append(Leaf(path, value))
            if cls is float and self._is_in_a_library and math.isinf(value):
                self.sentinels.add(path)
        elif key in self._with_arrays:
            self._mark(parent)
            if issubclass(cls, np.generic):  # one number may stand in many places
                self.leaves.append(Leaf(path, value))
        elif key in self.holders:
            self._parents[key].append(parent)
        elif key in self._left_out:
            return
        elif kind := _kind_of_class(cls):
            self.holders[key] = value
            self._parents[key].append(parent)
            if kind == "library" or depth > _DEEPEST_RECURSION:
                self._waiting.append((value, path, self._is_in_a_library or kind == "library"))
            else:
                self._enter(value, path, depth + 1)
        elif issubclass(cls, np.generic) and not is_inexact(value):
            return
        elif (is_array := kind_of(value)) or is_reference(value):
            self._paths[key] = path
            self._with_arrays.add(key)
            if parent not in self._with_arrays:
                self._mark(parent)
            self.leaves.append(Leaf(path, value if is_array else value[...]))
        elif issubclass(cls, float):
            self.leaves.append(Leaf(path, value))
        elif is_lazy(value):
            self._mark(parent)

    def _enter(self, holder: Any, path: str, depth: int) -> None:
        if self._in_bulk and is_table(holder):
            self._read_table(holder, path)
            return
        key = id(holder)
        for child_path, child in self._children(holder, path):
            self._meet(child, child_path, key, depth)

    def _mark(self, key: int) -> None:
        waiting = [key]
        while waiting:
            if (key := waiting.pop()) not in self._with_arrays:
                self._with_arrays.add(key)
                waiting += self._parents.pop(key, ())

    def _read_table(self, table: Any, path: str) -> None:
        """All its numbers make one leaf."""
        members = members_of(table)
        while any(isinstance(one, COLLECTIONS) and _has_float(one) for one in _samples(members)):
            members = list(chain.from_iterable(map(members_of, members)))
        classes = set(map(type, members))
        floats = {cls for cls in classes if issubclass(cls, float | np.floating)}
        numbers = [one for one in members if type(one) in floats] if floats else []
        if others := {cls for cls in classes - floats - ATOMS if not issubclass(cls, COLLECTIONS)}:
            arrays = (one for one in reversed(members) if type(one) in others and is_inexact(one))
            newest = list(islice(arrays, _MOST_SCALARS))
            numbers += [one.item().real for one in newest if not one.shape]
            if next(arrays, None) is not None:
                self.partly_read.append(path)
        if numbers:
            self.tables.add(id(table))
            self.leaves.append(Leaf(path, np.array(numbers, np.float64)))
            if floats != {float} or others:
                self._mark(id(table))

    def _children(self, holder: Any, path: str) -> Iterator[tuple[str, Any]]:
        for position, (name, child) in enumerate(items_of(holder)):
            if isinstance(name, str):  # an enum's member goes by its text
                yield child_name(path, f"{name}"), child
            elif isinstance(name, int):
                yield item_name(path, name), child
            else:  # an optimizer keeps its state by parameter
                yield item_name(path, self._paths.get(id(name), position)), child
        for name, child in attributes_of(holder).items():
            if child is not None and (type(child) not in _OFTEN_EMPTY or child):
                is_implied = name in _NOT_IN_PATHS or (
                    name == "data" and hasattr(type(holder), "keys")
                )
                yield path if is_implied else child_name(path, str(name)), child


def leaves_of(value: Any, path: str = "", *, in_bulk: bool = True) -> list[Leaf]:
    walk = Walk(in_bulk=in_bulk)
    walk.visit(value, path)
    return walk.leaves


@per_class
def _kind_of_class(cls: Any) -> HolderKind | None:
    if issubclass(cls, COLLECTIONS):
        return "collection"
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    if issubclass(cls, _FIXED + _PLUMBING) or "torch.Tensor" in names:
        return None
    if (
        any(name.startswith((*_NEVER_STATE, _STAND_INS)) for name in names)
        or cls.__name__ == "TraceState"
    ):
        return None
    if is_user_class(cls):
        return None if hasattr(cls, "__next__") else "model"
    if any(name.startswith(_MODEL_PACKAGES + _PLAIN_HOLDERS) for name in names):
        return "model"
    has_attributes = cls.__dictoffset__ or slots_of(cls)
    is_standard = package_of(cls) in sys.stdlib_module_names
    is_opaque = is_standard or hasattr(cls, "__next__") or not has_attributes
    return None if is_opaque else "library"


def _samples(members: list[Any]) -> Iterable[Any]:
    return (members[at] for at in (0, len(members) // 3, len(members) // 2, -1) if members)


def _is_record(value: Any, depth: int = 0) -> bool:
    if issubclass(type(value), COLLECTIONS):
        return depth < 4 and all(_is_record(one, depth + 1) for one in members_of(value)[:8])
    if kind_of(value):  # a single number, unless it is a weight
        is_weight = getattr(value, "requires_grad", False) and value.is_leaf
        return not value.shape and not is_weight
    return type(value) in ATOMS


def _has_float(record: Any) -> bool:
    if issubclass(type(record), COLLECTIONS):
        return any(map(_has_float, members_of(record)))
    return is_inexact(record)
