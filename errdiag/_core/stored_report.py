"""Reads back a JSON report, for `merge` and `--baseline`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from errdiag._core.files import StrPath, read_text
from errdiag._core.report import SCHEMA_VERSION, Report
from errdiag.errors import ConfigError

_SIZE_LIMIT = 1 << 28
# `Report` has defaults for most of these, but a report that lacks them must not read as whole.
_REQUIRED = ("schema_version", "command", "targets", "complete", "checked", "failed", "findings")


@dataclass
class _Version:
    schema_version: int


def read_report(path: StrPath, what: str) -> Report:
    """The report at `path`. `what` names its role in errors, such as "baseline"."""
    text = read_text(path, what, limit=_SIZE_LIMIT)
    name = f"the {what} {os.fspath(path)}"
    try:
        return _validate(_parse(text), name)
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


def _validate(data: dict[str, Any], name: str) -> Report:
    if "schema_version" not in data:
        raise _NotAReport("it is SARIF" if "runs" in data else "it has no schema_version")
    try:
        version = TypeAdapter(_Version).validate_python(data).schema_version
        if version > SCHEMA_VERSION:
            raise ConfigError(
                f"{name} has schema version {version}, and this errdiag reads up to "
                f"{SCHEMA_VERSION}",
                hint="Upgrade errdiag, or write the report again with this release.",
            )
        if missing := [key for key in _REQUIRED if key not in data]:
            raise _NotAReport(f"it has no {missing[0]!r}")
        return Report.from_dict(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise _NotAReport(f"it has no {where}") from None
        raise _NotAReport(f"{where} cannot be {json.dumps(first['input'])[:40]}") from None
