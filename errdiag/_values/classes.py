"""Tells classes apart without importing the libraries that define them."""

from __future__ import annotations

import sys

from errdiag._diagnose.stacks import is_user_file
from errdiag._values.members import namespace_of, per_class


def has_base(value: object, package: str, name: str | None = None) -> bool:
    """`isinstance` for a class of a library that need not be installed."""
    return (package, name) in lineage_of(type(value))


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if module is None:
        return package_of(cls) not in sys.stdlib_module_names
    file = namespace_of(module).get("__file__")
    return isinstance(file, str) and is_user_file(file)


def has_dataset_methods(cls: type) -> bool:
    defined = {name for base in cls.__mro__ for name in vars(base)}
    return "__iter__" in defined or {"__len__", "__getitem__"} <= defined


@per_class
def lineage_of(cls: type) -> frozenset[tuple[str, str | None]]:
    """The package of each base, with the base's name and without."""
    return frozenset(
        (package_of(base), name) for base in cls.__mro__ for name in (None, base.__name__)
    )
