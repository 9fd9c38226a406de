"""Calls the user's factory with the values of `--arg`."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from errdiag.errors import ConfigError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_CONVERTERS: dict[str, Callable[[str], object]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": lambda text: _SWITCHES[text.lower()],
    "Path": Path,
    "PosixPath": Path,
}


def missing_arguments(factory: Any, arguments: dict[str, Any]) -> list[str]:
    return [
        name
        for name, parameter in _parameters(factory).items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and name not in arguments
    ]


def call_factory(factory: Any, name: str, arguments: dict[str, Any]) -> Any:
    parameters = _parameters(factory)
    if missing := missing_arguments(factory, arguments):
        flags = " ".join(f"--arg {argument}=VALUE" for argument in missing)
        raise ConfigError(f"{name} needs {', '.join(missing)}", hint=f"Pass {flags}.")
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key in arguments:
        if key not in parameters and not takes_any:
            hint = f"It takes {', '.join(parameters) or 'no arguments'}."
            raise ConfigError(f"{name} has no argument {key!r}", hint=hint)
    return factory(**{key: _convert(key, v, parameters.get(key)) for key, v in arguments.items()})


def _parameters(factory: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(factory).parameters)
    except (TypeError, ValueError):
        return {}


def _convert(key: str, value: object, parameter: inspect.Parameter | None) -> object:
    """Text takes the type of the annotation or the default, or else the type it looks like."""
    if not isinstance(value, str):
        return value
    types = _declared_types(parameter) if parameter else []
    if "None" in types and value.lower() in ("none", "null"):
        return None
    known = [name for name in types if name in _CONVERTERS]
    for name in known:
        try:
            return _CONVERTERS[name](value)
        except (ValueError, KeyError):
            continue
    is_annotated = parameter is not None and parameter.annotation is not parameter.empty
    if known and is_annotated and set(types) <= {*known, "None"}:
        raise ConfigError(f"--arg {key}={value} is no {known[0]}", hint="Correct the value.")
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    try:
        return json.loads(value)
    except ValueError:
        return value


def _declared_types(parameter: inspect.Parameter) -> list[str]:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        has_default = parameter.default is not parameter.empty and parameter.default is not None
        return [type(parameter.default).__name__] if has_default else []
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = text.replace("typing.", "")
    if text.startswith("Optional["):
        text = text[len("Optional[") : -1] + "|None"
    return [part.strip().rpartition(".")[2] for part in text.split("|")]
