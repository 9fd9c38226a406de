"""Finds the dataset in the user's module."""

from __future__ import annotations

import array
import functools
import inspect
import io
import re
from collections.abc import Iterable, Mapping, Set
from types import ModuleType
from typing import Any

from errdiag._scan.worker.classes import has_base, has_dataset_methods
from errdiag._scan.worker.factories import call_factory, missing_arguments
from errdiag._text import did_you_mean
from errdiag.errors import ConfigError

FACTORIES = ("get_dataset", "make_dataset", "build_dataset", "load_data")
_NEVER_DATASETS = (str, bytes, bytearray, Mapping, Set, io.IOBase, ModuleType, type, BaseException)
_MOST_SPLITS = 8
_PLAIN_CONTAINERS = (list, tuple, range, array.array)


def find_dataset(
    module: ModuleType, place: str, name: str | None, arguments: dict[str, Any]
) -> tuple[str, Any]:
    """The name that was chosen and the dataset, built if the name is a factory or a class."""
    name = name or _choose(module, place, arguments)
    found: Any = module
    is_built = False
    parts = _parts(name)
    for position, part in enumerate(parts, 1):
        found = _member(found, part, f"{place} has no {name!r}")
        leads_on = position < len(parts) and isinstance(found, type)  # as in `Corpus.load`
        if _is_factory(found) and not (is_built or leads_on):
            found, is_built = call_factory(found, part, arguments), True
    if is_built:
        return name, found
    if arguments:
        factory = next((f for f in FACTORIES if hasattr(module, f)), "FUNCTION")
        raise ConfigError(
            f"--arg feeds a factory, but {place}:{name} is already built",
            hint=f"Name the function that builds it, as in {place}:{factory}.",
        )
    return name, found


def look_up(module: ModuleType, place: str, name: str) -> Any:
    found: Any = module
    for part in _parts(name):
        found = _member(found, part, f"{place} has no {name!r}")
    return found


def holds_datasets(value: object) -> bool:
    """Whether it is `(train, val)` or the like, which would pass as a dataset of two samples."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MOST_SPLITS:
        return False
    if any(re.search("Dataset|DataLoader|DataPipe", type(item).__name__) for item in value):
        return True
    return all(
        _is_dataset(item)
        and not has_base(item, "torch_geometric")
        and (not _is_plain(item) or (type(value) is tuple and not isinstance(item, tuple)))
        for item in value
    )


def _parts(name: str) -> list[str]:
    """`loader.dataset`, `splits.train` and `pair[0]` lead through attributes, keys and places."""
    return re.findall(r"""[^.\[\]"']+""", name)


def _member(holder: Any, part: str, complaint: str) -> Any:
    if isinstance(holder, Mapping) and part in holder:
        return holder[part]
    if isinstance(holder, list | tuple) and part.isdecimal() and int(part) < len(holder):
        return holder[int(part)]
    if hasattr(holder, part):
        return getattr(holder, part)
    names = [str(name) for name in (holder if isinstance(holder, Mapping) else dir(holder))]
    hint = did_you_mean(part, names).strip() or "Define it at the top level of the file."
    raise ConfigError(complaint, hint=hint)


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
    return callable(value) and not has_dataset_methods(type(value))


def _is_class(cls: type) -> bool:
    is_model = any(base.__name__ == "Module" for base in cls.__mro__)
    unfit = is_model or issubclass(cls, (*_NEVER_DATASETS, tuple)) or inspect.isabstract(cls)
    return has_dataset_methods(cls) and not unfit


def _is_dataset(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _NEVER_DATASETS) or not has_dataset_methods(cls):
        return False
    # Models, transforms, samplers and typing's aliases have these methods too.
    lookalikes = ("Module", "Sampler", "Flag", "Compose", "BaseCompose", "BaseModel")
    is_lookalike = any(base.__name__ in lookalikes for base in cls.__mro__)
    return not (is_lookalike or cls.__module__ in ("typing", "types", "_csv", "csv"))


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN_CONTAINERS) or hasattr(type(value), "__array__")
