"""Reads back a JSON report, for `merge` and `--baseline`."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import typing
from collections.abc import Iterator
from typing import Any

from errdiag._files import StrPath, read_text
from errdiag._report import SCHEMA_VERSION, Report
from errdiag.errors import ConfigError

_SIZE_LIMIT = 1 << 28
# `Report` has defaults for most of these, but a report that lacks them must not read as whole.
_REQUIRED = ("schema_version", "command", "targets", "complete", "checked", "failed", "findings")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(?:\.0)?")

_types_of = functools.cache(typing.get_type_hints)


def read_report(path: StrPath, what: str) -> Report:
    """The report at `path`. `what` names its role in errors, such as "baseline"."""
    text = read_text(path, what, limit=_SIZE_LIMIT)
    name = f"the {what} {os.fspath(path)}"
    try:
        data = _parse(text)
        _check_version(data, name)
        return _validate(data)
    except (_NotAReport, RecursionError) as error:
        reason = error if isinstance(error, _NotAReport) else "it is nested too deeply"
        raise ConfigError(
            f"{name} is not a JSON report of errdiag: {reason}",
            hint="Write one with --report json=PATH.",
        ) from None


class _NotAReport(Exception):
    """Its message says why."""


def _parse(text: str) -> dict[str, Any]:
    if not text.strip():
        raise _NotAReport("it is empty")
    if not text.lstrip().startswith("{"):
        raise _NotAReport(f"it starts with {text.strip().splitlines()[0][:40]!r}")
    try:
        data: dict[str, Any] = json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise _NotAReport("it is cut short") from None
        raise _NotAReport(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except ValueError:
        raise _NotAReport("it holds a number with thousands of digits") from None
    return data


def _check_version(data: dict[str, Any], name: str) -> None:
    if "schema_version" not in data:
        raise _NotAReport("it is SARIF" if "runs" in data else "it has no schema_version")
    version = _conform(data["schema_version"], int, ".schema_version")
    if version > SCHEMA_VERSION:
        raise ConfigError(
            f"{name} has schema version {version}, and this errdiag reads up to {SCHEMA_VERSION}",
            hint="Upgrade errdiag, or write the report again with this release.",
        )


def _validate(data: dict[str, Any]) -> Report:
    if missing := [key for key in _REQUIRED if key not in data]:
        raise _NotAReport(f"it has no {missing[0]!r}")
    return Report.from_dict(_conform(data, Report, ""))


def _conform(value: Any, wanted: Any, where: str) -> Any:
    """`value`, if it is the JSON form of the type `wanted`, less the fields that we do not know."""
    if wanted is int:  # all of ours are counts and positions
        if type(value) is int and value >= 0:
            return value
        if number := _WHOLE_NUMBER.fullmatch(str(value)):  # as another tool may have saved it
            return int(number[1])
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if type(None) in arguments:
        return None if value is None else _conform(value, arguments[0], where)
    if origin is list and isinstance(value, list):
        return [_conform(item, arguments[0], f"{where}.{n}") for n, item in enumerate(value)]
    if dataclasses.is_dataclass(wanted) and isinstance(value, dict):
        return dict(_conforming_fields(value, wanted, where))
    if origin is typing.Literal and value in arguments:
        return value
    if wanted is not int and type(value) is (origin or wanted):
        return value
    raise _NotAReport(f"{where[1:]} cannot be {json.dumps(value)[:40]}")


def _conforming_fields(data: dict[str, Any], record: Any, where: str) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(record):
        name = field.name
        if name in data:
            yield name, _conform(data[name], _types_of(record)[name], f"{where}.{name}")
        elif field.default is field.default_factory:  # neither is given
            raise _NotAReport(f"it has no {where[1:]}.{name}")
