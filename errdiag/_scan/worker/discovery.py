"""Finds the dataset in the user's module."""

from __future__ import annotations

import array
import functools
import inspect
import io
import re
from collections.abc import Iterable, Mapping, Set
from difflib import get_close_matches
from types import ModuleType
from typing import Any

from errdiag._scan.worker.factories import call_factory, missing_arguments
from errdiag.errors import ConfigError

FACTORIES = ("get_dataset", "make_dataset", "build_dataset", "load_data")
_NEVER_DATASETS = (str, bytes, bytearray, Mapping, Set, io.IOBase, ModuleType, type, BaseException)
_PLAIN_CONTAINERS = (list, tuple, range, array.array)


def find_dataset(
    module: ModuleType, place: str, name: str | None, arguments: dict[str, Any]
) -> tuple[str, Any]:
    """The name that was chosen and the dataset, built if the name is a factory or a class."""
    name = name or _choose(module, place, arguments)
    found = look_up(module, place, name)
    if _is_factory(found):
        return name, call_factory(found, name, arguments)
    if arguments:
        factory = next((f for f in FACTORIES if hasattr(module, f)), "FUNCTION")
        raise ConfigError(
            f"--arg feeds a factory, but {place}:{name} is already built",
            hint=f"Name the function that builds it, as in {place}:{factory}.",
        )
    return name, found


def look_up(module: ModuleType, place: str, name: str) -> Any:
    """Follow a name such as `loader.dataset` or `splits.train`, through attributes and keys."""
    found: Any = module
    for part in re.findall(r"""[^.\[\]"']+""", name):
        if isinstance(found, Mapping) and part in found:
            found = found[part]
        elif hasattr(found, part):
            found = getattr(found, part)
        else:
            names = found if isinstance(found, Mapping) else dir(found)
            nearest = get_close_matches(part, [str(n) for n in names], 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "Define it at the top level."
            raise ConfigError(f"{place} has no {name!r}", hint=hint)
    return found


def has_base(value: object, package: str, name: str | None = None) -> bool:
    """`isinstance` for a class of a library that need not be installed."""
    return any(
        str(base.__module__).partition(".")[0] == package and name in (None, base.__name__)
        for base in type(value).__mro__
    )


def _choose(module: ModuleType, place: str, arguments: dict[str, Any]) -> str:
    names = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    if "dataset" in names and not isinstance(names["dataset"], ModuleType):
        return "dataset"
    factories = [name for name in FACTORIES if _is_factory(names.get(name))]
    ready = [name for name in factories if not missing_arguments(names[name], arguments)]
    candidates = _distinct(ready, names) or _dataset_like(module, names, factories)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise ConfigError(
            f"{place} has several candidates: {', '.join(candidates)}",
            hint=f"Name one, as in `errdiag scan {place}:{candidates[0]}`.",
        )
    raise ConfigError(
        f"{place} has no dataset",
        hint=f"Assign it to `dataset` outside any `__main__` guard, define `get_dataset()`, or "
        f"name it as {place}:NAME.",
    )


def _dataset_like(module: ModuleType, names: dict[str, Any], factories: list[str]) -> list[str]:
    """Lists and arrays are often only a dataset's parts, and passing those would prove nothing."""
    objects = _distinct((name for name, value in names.items() if _is_dataset(value)), names)
    if proper := [name for name in objects if not _is_plain(names[name])]:
        return proper
    classes = [
        name
        for name, value in names.items()
        if isinstance(value, type) and value.__module__ == module.__name__ and _is_class(value)
    ]
    variables = [name for name in objects if not name.isupper()]
    return variables + (factories or _distinct(classes, names)) or objects


def _distinct(chosen: Iterable[str], names: dict[str, Any]) -> list[str]:
    by_object: dict[int, str] = {}
    for name in chosen:
        by_object.setdefault(id(names[name]), name)
    return list(by_object.values())


def _is_factory(value: object) -> bool:
    if isinstance(value, type | functools.partial) or inspect.isroutine(value):
        return True
    return callable(value) and not _has_dataset_methods(type(value))


def _has_dataset_methods(cls: type) -> bool:
    defined = {name for base in cls.__mro__ for name in vars(base)}
    return "__iter__" in defined or {"__len__", "__getitem__"} <= defined


def _is_class(cls: type) -> bool:
    is_model = any(base.__name__ == "Module" for base in cls.__mro__)
    unfit = is_model or issubclass(cls, (*_NEVER_DATASETS, tuple)) or inspect.isabstract(cls)
    return _has_dataset_methods(cls) and not unfit


def _is_dataset(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _NEVER_DATASETS) or not _has_dataset_methods(cls):
        return False
    # Models, transforms, samplers and typing's aliases have these methods too.
    lookalikes = ("Module", "Sampler", "Flag", "Compose", "BaseCompose", "BaseModel")
    is_lookalike = any(base.__name__ in lookalikes for base in cls.__mro__)
    return not (is_lookalike or cls.__module__ in ("typing", "types", "_csv", "csv"))


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN_CONTAINERS) or hasattr(type(value), "__array__")
