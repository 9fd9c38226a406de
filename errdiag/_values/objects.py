"""Walks whatever holds a model: pytrees, torch modules, optimizers, NNX graphs, any trainer.

`is_holder`, `items_of` and `attributes_of` alone say what a value's children are. They run none of
the value's own code, since a library's objects may import, warn or fetch when they are asked.
"""

from __future__ import annotations

import enum
import functools
import io
import logging
import math
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from types import MemberDescriptorType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from errdiag._diagnose.stacks import is_user_file
from errdiag._values.arrays import is_inexact, is_lazy, is_reference, kind_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type})
_OFTEN_EMPTY = frozenset({dict, OrderedDict})  # a torch module has a dozen tables of hooks

_COLLECTIONS = (dict, list, tuple, deque)
_DEEPEST_RECURSION = 50
_LONGEST_WALKED = 256  # plain records
_MOST_SCALARS = 1024  # of a table; each may be a round trip to the device
_MODEL_PACKAGES = ("torch.nn.", "torch.optim.", "torch.amp.", "flax.", "equinox.")
_PLAIN_HOLDERS = ("types.SimpleNamespace", "argparse.Namespace", "collections.UserDict")
_NEVER_STATE = ("torch.utils.data.", "datasets.", "grain.", "jax.", "jaxlib.", "pandas.")
_FIXED = (type, BaseException, str, int, float, set, frozenset, enum.Enum, np.ndarray, np.generic)
_PLUMBING = (ModuleType, io.IOBase, logging.Filterer, threading.Thread)
# Attributes that frameworks keep their members in, and that nobody writes in a path.
_UNSPOKEN = frozenset(
    {"_modules", "_parameters", "_buffers", "_raw_value", "raw_value", "_dict", "_mapping"}
)

# "model" is the user's own or a framework's building block, and "library" any other object.
Shape = Literal["collection", "model", "library"]


class Leaf(NamedTuple):
    """An array or a Python float, and how the user's code would reach it."""

    path: str
    value: Any


def is_holder(value: Any) -> bool:
    """Whether `value` is something to look inside. Loggers, files and loaders are not."""
    return shape_of(value) is not None


def shape_of(value: Any) -> Shape | None:
    cls: type = type(value)
    return _shape_of_class(cls)


def items_of(holder: Any) -> list[tuple[Any, Any]]:
    cls: type = type(holder)
    base = collection_base(cls)
    if base is None:
        return []
    return list(base.items(holder) if issubclass(cls, dict) else enumerate(base.__iter__(holder)))


def attributes_of(holder: Any) -> dict[str, Any]:
    cls: type = type(holder)
    if cls in _COLLECTIONS:
        return {}
    attributes = dict(namespace_of(holder))
    for name, slot in slots_of(cls).items():
        try:
            attributes[name] = slot.__get__(holder)
        except AttributeError:
            continue
    return attributes


def namespace_of(holder: Any) -> dict[str, Any]:
    try:
        namespace = object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return namespace if isinstance(namespace, dict) else {}


@functools.cache
def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


@functools.cache
def collection_base(cls: type) -> Any:
    """The built-in class to read and write through, as a subclass may forbid or reinterpret it."""
    return next((base for base in (OrderedDict, *_COLLECTIONS) if issubclass(cls, base)), None)


def is_table(value: Any) -> bool:
    """A long run of plain records, such as past losses or a vocabulary. It is read in bulk."""
    cls: type = type(value)
    base = collection_base(cls)
    if base is None or base.__len__(value) <= _LONGEST_WALKED:
        return False
    return all(map(_is_record, _samples(_members(value))))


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
        elif shape := shape_of(value):
            self.holders[key] = value
            self._parents[key].append(parent)
            if shape == "library" or depth > _DEEPEST_RECURSION:
                self._waiting.append((value, path, self._is_in_a_library or shape == "library"))
            else:
                self._enter(value, path, depth + 1)
        elif issubclass(cls, np.generic) and not is_inexact(value):
            return
        elif kind_of(value) or is_reference(value):
            self._paths[key] = path
            self._with_arrays.add(key)
            self._mark(parent)
            self.leaves.append(Leaf(path, value[...] if is_reference(value) else value))
        elif issubclass(cls, float):
            self.leaves.append(Leaf(path, value))
        elif is_lazy(value):
            self._mark(parent)

    def _enter(self, holder: Any, path: str, depth: int) -> None:
        if self._in_bulk and is_table(holder):
            self._read_table(holder, path)
            return
        for child_path, child in self._children(holder, path):
            self._meet(child, child_path, id(holder), depth)

    def _mark(self, key: int) -> None:
        waiting = [key]
        while waiting:
            if (key := waiting.pop()) not in self._with_arrays:
                self._with_arrays.add(key)
                waiting += self._parents.pop(key, ())

    def _read_table(self, table: Any, path: str) -> None:
        """All its numbers make one leaf."""
        members = _members(table)
        while any(isinstance(one, _COLLECTIONS) and _has_float(one) for one in _samples(members)):
            members = list(chain.from_iterable(map(_members, members)))
        classes = set(map(type, members))
        floats = {cls for cls in classes if issubclass(cls, float | np.floating)}
        numbers = [one for one in members if type(one) in floats] if floats else []
        if others := {cls for cls in classes - floats - ATOMS if not issubclass(cls, _COLLECTIONS)}:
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
        dot = f"{path}." if path else ""
        fields = getattr(type(holder), "_fields", None) if isinstance(holder, tuple) else None
        for position, (key, child) in enumerate(items_of(holder)):
            name = fields[key] if fields else key
            if isinstance(name, str):
                yield f"{dot}{name}", child
            elif isinstance(name, int):
                yield f"{path}[{name}]", child
            else:  # an optimizer keeps its state by parameter
                yield f"{path}[{self._paths.get(id(name), position)}]", child
        for name, child in attributes_of(holder).items():
            if child is not None and (type(child) not in _OFTEN_EMPTY or child):
                unspoken = name in _UNSPOKEN or (name == "data" and hasattr(type(holder), "keys"))
                yield path if unspoken else f"{dot}{name}", child


def leaves_of(value: Any, path: str = "", *, in_bulk: bool = True) -> list[Leaf]:
    walk = Walk(in_bulk=in_bulk)
    walk.visit(value, path)
    return walk.leaves


@functools.cache
def is_user_class(cls: type) -> bool:
    if _is_standard(cls):
        return False
    module = sys.modules.get(cls.__module__)
    return module is None or is_user_file(namespace_of(module).get("__file__") or "<built-in>")


def _is_standard(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in sys.stdlib_module_names


@functools.cache
def _shape_of_class(cls: Any) -> Shape | None:
    if issubclass(cls, _COLLECTIONS):
        return "collection"
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    if issubclass(cls, _FIXED + _PLUMBING) or "torch.Tensor" in names:
        return None
    if any(name.startswith(_NEVER_STATE) for name in names) or cls.__name__ == "TraceState":
        return None
    if is_user_class(cls):
        return None if hasattr(cls, "__next__") else "model"
    if any(name.startswith(_MODEL_PACKAGES + _PLAIN_HOLDERS) for name in names):
        return "model"
    has_attributes = cls.__dictoffset__ or slots_of(cls)
    is_opaque = _is_standard(cls) or hasattr(cls, "__next__") or not has_attributes
    return None if is_opaque else "library"


def _members(value: Any) -> list[Any]:
    cls: type = type(value)
    if (base := collection_base(cls)) is None:
        return [value]
    return list(dict.values(value) if issubclass(cls, dict) else base.__iter__(value))


def _samples(members: list[Any]) -> Iterable[Any]:
    return (members[at] for at in (0, len(members) // 3, len(members) // 2, -1) if members)


def _is_record(value: Any, depth: int = 0) -> bool:
    if issubclass(type(value), _COLLECTIONS):
        return depth < 4 and all(_is_record(one, depth + 1) for one in _members(value)[:8])
    if kind_of(value):  # a single number, unless it is a weight
        is_weight = getattr(value, "requires_grad", False) and value.is_leaf
        return not value.shape and not is_weight
    return type(value) in ATOMS


def _has_float(record: Any) -> bool:
    if issubclass(type(record), _COLLECTIONS):
        return any(map(_has_float, _members(record)))
    return is_inexact(record)
