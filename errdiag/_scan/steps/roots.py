"""Finds what a step uses besides its arguments: globals, closures, the object it is bound to."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from errdiag._failure import Location
from errdiag._scan.steps.objects import Walk, attributes_of, is_holder, is_user_class, items_of
from errdiag._stacks import is_user_file

UNBOUND: Any = type("Unbound", (), {})

# Where jit, nnx.jit, torch.compile and functools.wraps keep the function that they wrap.
_WRAPPED = ("__wrapped__", "_torchdynamo_orig_callable", "fun", "_fun", "fn", "f")


@dataclass(frozen=True, eq=False)
class Root:
    """A variable: `name` in a namespace, or a closure's cell."""

    name: str
    place: dict[str, Any] | CellType

    def get(self) -> Any:
        if isinstance(self.place, dict):
            return self.place.get(self.name, UNBOUND)
        try:
            return self.place.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
        if not isinstance(self.place, dict):
            if value is not UNBOUND:
                self.place.cell_contents = value
        elif value is UNBOUND:
            self.place.pop(self.name, None)
        else:
            self.place[self.name] = value


def find_roots(step: Any, state: Any) -> list[Root]:
    """Only what the code names is found, so a dataset that lies beside the model is left out."""
    search = _Search()
    search.follow([state])
    search.follow([step], owner="self")
    return list(search.roots.values())


def user_function(step: Any) -> FunctionType | None:
    """The user's own function inside `step`, which may be wrapped or bound."""
    for _ in range(10):
        if isinstance(step, FunctionType) and is_user_file(step.__code__.co_filename):
            return step
        if isinstance(step, MethodType | functools.partial):
            step = step.__func__ if isinstance(step, MethodType) else step.func
        else:
            step = next(_wrapped(step), type(step).__call__)
    return None


def definition_of(step: Any) -> Location | None:
    code = function.__code__ if (function := user_function(step)) else None
    return Location(code.co_filename, code.co_firstlineno, code.co_name) if code else None


class _Search:
    def __init__(self) -> None:
        self.roots: dict[tuple[int, str], Root] = {}
        self._seen: dict[int, Any] = {}

    def follow(self, values: Iterable[Any], owner: str | None = None) -> None:
        """With `owner`, the values are variables in their own right, and go by that name."""
        waiting = list(values)
        for value in waiting if owner else ():
            self._own(owner or "", value)
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._used_by(value))

    def _used_by(self, value: Any) -> Iterator[Any]:
        if isinstance(value, MethodType):
            yield from (value.__func__, self._own("self", value.__self__))
        elif isinstance(value, functools.partial):
            yield value.func
            yield from (self._own("argument", argument) for argument in value.args)
            yield from (self._own(*keyword) for keyword in value.keywords.items())
        elif isinstance(value, FunctionType):
            yield from self._used_by_function(value)
        elif isinstance(value, type):
            for base in filter(is_user_class, value.__mro__):
                for member in vars(base).values():
                    yield member.fget if isinstance(member, property) else member
        elif is_holder(value):
            yield type(value)
            yield from (child for _, child in items_of(value))
            yield from attributes_of(value).values()
        if callable(value) or isinstance(value, classmethod):
            yield from _wrapped(value)

    def _used_by_function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        cells = map(Root, code.co_freevars, function.__closure__ or ())
        if not is_user_file(code.co_filename):  # a decorator's wrapper, around what matters
            for cell in cells:
                if callable(value := cell.get()):
                    yield value
                elif _holds_arrays(value):
                    yield self._add(cell)
            return
        yield from map(self._add, cells)
        yield from (self._own("default", value) for value in function.__defaults__ or ())
        names = list(dict.fromkeys(_names(code)))
        namespaces = [function.__globals__]
        for namespace in namespaces:
            for name in names:
                value = namespace.get(name, UNBOUND)
                if not isinstance(value, ModuleType):
                    if value is not UNBOUND or namespace is function.__globals__:
                        yield self._add(Root(name, namespace))
                elif _is_user_module(value) and not any(vars(value) is n for n in namespaces):
                    namespaces.append(vars(value))

    def _add(self, root: Root) -> Any:
        self.roots.setdefault((id(root.place), root.name), root)
        return root.get()

    def _own(self, name: str, value: Any) -> Any:
        if is_holder(value):
            self.roots.setdefault((id(value), ""), Root(name, {name: value}))
        return value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _wrapped(value: Any) -> Iterator[Any]:
    if isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif not isinstance(value, type):
        attributes = attributes_of(value)
        yield from (attributes[name] for name in _WRAPPED if callable(attributes.get(name)))


def _holds_arrays(value: Any) -> bool:
    walk = Walk()
    walk.visit(value, "")
    return walk.mentions > 0


def _is_user_module(module: ModuleType) -> bool:
    return is_user_file(vars(module).get("__file__") or "<built-in>")
