"""Walks whatever holds a model: pytrees, dataclasses, torch modules, optimizers, NNX graphs."""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from errdiag._scan.steps.arrays import is_inexact, is_reference, kind_of
from errdiag._stacks import is_user_file

DEEPEST = 100
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type})

_COLLECTIONS = (dict, list, tuple, deque)
_OFTEN_EMPTY = frozenset({dict, OrderedDict, set, type(None)})
_LONGEST_LOG = 256
_SEARCH_BUDGET = 200
_MODEL_PACKAGES = ("torch.nn.", "torch.optim.", "torch.amp.", "flax.", "equinox.")
_PLAIN_HOLDERS = ("types.SimpleNamespace", "argparse.Namespace", "collections.UserDict")
_NEVER_STATE = ("torch.utils.data.", "datasets.", "grain.", "jax.", "jaxlib.", "pandas.")
# Attributes that frameworks keep their members in, and that nobody writes in a path.
_UNSPOKEN = frozenset(
    {"_modules", "_parameters", "_buffers", "_raw_value", "raw_value", "_dict", "_mapping"}
)


class Leaf(NamedTuple):
    """An array or a Python float, and how the user's code would reach it."""

    path: str
    value: Any


def is_holder(value: Any, *, even_logs: bool = False) -> bool:
    """Whether `value` is something to look inside. Loggers, files and loaders are not."""
    if isinstance(value, _COLLECTIONS):
        return even_logs or not _is_log(value)
    verdict = _holds_state(value.__class__)
    return _has_array(value) if verdict is None else verdict


def items_of(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, dict):
        return list(holder.items())
    return list(enumerate(holder)) if isinstance(holder, _COLLECTIONS) else ()


def attributes_of(holder: Any) -> dict[str, Any]:
    """Read past `__getattr__`, which models often override."""
    cls: type = type(holder)
    if cls in _COLLECTIONS:
        return {}
    attributes = dict(object.__getattribute__(holder, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in slots_of(cls).items():
        try:
            attributes[name] = slot.__get__(holder)
        except AttributeError:
            continue
    return attributes


@functools.cache
def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


class Walk:
    """Visits each array and each holder once, however many names it has.

    `mentions` grows whenever an array is met, even inside a holder that was visited before.
    """

    def __init__(self, left_out: Container[int] = (), *, even_logs: bool = False) -> None:
        self.leaves: list[Leaf] = []
        self.holders: dict[int, Any] = {}
        self.mentions = 0
        self._left_out, self._even_logs = left_out, even_logs
        self._paths: dict[int, str] = {}  # of the arrays, and of the holders that have any

    def visit(self, value: Any, path: str, depth: int = 0) -> None:
        if type(value) in ATOMS or isinstance(value, np.generic):
            if is_inexact(value):
                self.mentions += isinstance(value, np.generic)
                self.leaves.append(Leaf(path, value))
        elif id(value) in self._paths:
            self.mentions += 1
        elif id(value) in self.holders or id(value) in self._left_out:
            return
        elif kind_of(value) or is_reference(value):
            self.mentions += 1
            self._paths[id(value)] = path
            self.leaves.append(Leaf(path, value[...] if is_reference(value) else value))
        elif depth < DEEPEST and is_holder(value, even_logs=self._even_logs):
            self.holders[id(value)] = value
            mentions = self.mentions
            for child_path, child in self._children(value, path):
                self.visit(child, child_path, depth + 1)
            if self.mentions > mentions:
                self._paths[id(value)] = path

    def _children(self, holder: Any, path: str) -> Iterator[tuple[str, Any]]:
        dot = f"{path}." if path else ""
        fields = getattr(holder, "_fields", None) if isinstance(holder, tuple) else None
        for position, (key, child) in enumerate(items_of(holder)):
            name = fields[key] if fields else key
            if isinstance(name, str):
                yield f"{dot}{name}", child
            elif isinstance(name, int):
                yield f"{path}[{name}]", child
            else:  # an optimizer keeps its state by parameter
                yield f"{path}[{self._paths.get(id(name), position)}]", child
        for name, child in attributes_of(holder).items():
            # A torch module has a dozen empty tables of hooks.
            if type(child) not in _OFTEN_EMPTY or child:
                unspoken = name in _UNSPOKEN or (name == "data" and hasattr(holder, "keys"))
                yield path if unspoken else f"{dot}{name}", child


def leaves_of(value: Any, path: str = "", *, even_logs: bool = False) -> list[Leaf]:
    walk = Walk(even_logs=even_logs)
    walk.visit(value, path)
    return walk.leaves


@functools.cache
def is_user_class(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    module = sys.modules.get(cls.__module__)
    return module is None or is_user_file(getattr(module, "__file__", None) or "<built-in>")


@functools.cache
def _holds_state(cls: type) -> bool | None:
    """None for a class of another library, whose instances have to be looked at."""
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    is_fixed = issubclass(cls, type | BaseException | str | int | float | set | frozenset)
    if is_fixed or hasattr(cls, "__next__") or any(n.startswith(_NEVER_STATE) for n in names):
        return False
    if "torch.Tensor" in names or cls.__name__ == "TraceState":
        return False
    if is_user_class(cls) or any(n.startswith(_MODEL_PACKAGES + _PLAIN_HOLDERS) for n in names):
        return True
    return False if cls.__module__.partition(".")[0] in sys.stdlib_module_names else None


def _has_array(value: Any) -> bool:
    waiting = deque([value])
    for _ in range(_SEARCH_BUDGET):
        if not waiting:
            break
        item = waiting.popleft()
        if kind_of(item):
            return True
        if isinstance(item, _COLLECTIONS):
            members = islice(item.values() if isinstance(item, dict) else item, 4)
        elif _holds_state(item.__class__) is not False:
            members = islice(attributes_of(item).values(), _SEARCH_BUDGET)
        else:
            continue
        waiting.extend(member for member in members if type(member) not in ATOMS)
    return False


def _is_log(collection: Any) -> bool:
    """A long run of plain records, such as past losses or a vocabulary, is no model's state."""
    if len(collection) <= _LONGEST_LOG:
        return False
    members = list(collection.values()) if isinstance(collection, dict) else collection
    return all(_is_record(members[at]) for at in (0, len(members) // 3, len(members) // 2, -1))


def _is_record(value: Any) -> bool:
    if isinstance(value, _COLLECTIONS):
        members = value.values() if isinstance(value, dict) else value
        return all(map(_is_record, islice(members, 8)))
    return type(value) in ATOMS or (kind_of(value) is not None and not value.shape)
