"""Imports the user's file or module as `python` would run it, but not as `__main__`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from errdiag._diagnose.stacks import claim_for_user
from errdiag.errors import ConfigError

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+(\.+)", re.M)


def import_user_code(place: str, directory: str) -> ModuleType:
    path = os.path.abspath(os.path.join(directory, place))
    if os.path.isfile(path):
        return _import_file(path, directory)
    if not place.endswith(".py") and all(part.isidentifier() for part in place.split(".")):
        if directory not in sys.path:
            sys.path.insert(0, directory)
        if module := _import_module(place):
            return module
    problem = "is a folder" if os.path.isdir(path) else "is neither a file nor a module"
    raise ConfigError(
        f"{place} {problem}",
        hint="Name the Python file that builds the dataset, as file.py[:NAME] or "
        "package.module[:NAME].",
    )


def _import_module(name: str) -> ModuleType | None:
    top = importlib.util.find_spec(name.partition(".")[0])
    if top is None:
        return None
    for root in top.submodule_search_locations or ():
        claim_for_user(os.path.join(root, ""))
    if top.origin:
        claim_for_user(top.origin)
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise
    return module if getattr(module, "__file__", None) else None


def _import_file(path: str, directory: str) -> ModuleType:
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == path:
            return module
    if os.path.splitext(path)[1] not in (".py", ""):
        raise ConfigError(
            f"{os.path.basename(path)} is not a Python file",
            hint="Write a .py file that builds the dataset from it, and scan that. For weights "
            "use `errdiag check-ckpt`, and for a log `errdiag logs`.",
        )
    root, parts = _package_of(path)
    folder = os.path.dirname(path)
    # A package's own folder comes last: its `types.py` or `datasets.py` must shadow nothing.
    sys.path.insert(0, root)
    sys.path.extend(extra for extra in (directory, folder) if extra not in sys.path)
    claim_for_user(path)
    name = ".".join(parts)
    if len(parts) > 1 or os.path.basename(path) == "__init__.py":
        return importlib.import_module(name)
    if name in sys.modules or "." in name:
        name = f"_errdiag_target_{name.replace('.', '_')}"
    loader = SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _package_of(path: str) -> tuple[str, list[str]]:
    """The folder to import from, and the parts of the module's name."""
    with open(path, "rb") as file:  # a package may lack __init__.py and still import relatively
        levels = max(map(len, _RELATIVE_IMPORT.findall(file.read())), default=0)
    root, name = os.path.split(path)
    parts = [] if name == "__init__.py" else [name.removesuffix(".py")]
    while levels > 0 or os.path.isfile(os.path.join(root, "__init__.py")):
        parent, package = os.path.split(root)
        if not package or "." in package or package in sys.modules:
            break
        root, levels = parent, levels - 1
        parts.insert(0, package)
    return root, parts or ["__init__"]
