"""Reads back a JSON report, for `merge` and `--baseline`."""

from __future__ import annotations

import json
import os
from typing import Any

from errdiag._files import StrPath, read_text
from errdiag._report import SCHEMA_VERSION, Report
from errdiag.errors import ConfigError

_SIZE_LIMIT = 1 << 28
# `Report` has defaults for most of these, but a report that lacks them must not read as whole.
_REQUIRED = ("schema_version", "command", "targets", "complete", "checked", "failed", "findings")


def read_report(path: StrPath, what: str) -> Report:
    """The report at `path`. `what` names its role in errors, such as "baseline"."""
    text = read_text(path, what, limit=_SIZE_LIMIT)
    name = f"the {what} {os.fspath(path)}"
    try:
        data = _parse(text)
        _check_version(data, name)
        return _validate(data)
    except _NotAReport as reason:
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
    except RecursionError:
        raise _NotAReport("it is nested too deeply") from None
    except ValueError:
        raise _NotAReport("it holds a number with thousands of digits") from None
    return data


def _check_version(data: dict[str, Any], name: str) -> None:
    if "schema_version" not in data:
        raise _NotAReport("it is SARIF" if "runs" in data else "it has no schema_version")
    version = str(data["schema_version"]).removesuffix(".0")
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise _NotAReport(f"its schema_version is {version[:40]!r}")
    if int(version) > SCHEMA_VERSION:
        raise ConfigError(
            f"{name} has schema version {version}, and this errdiag reads up to {SCHEMA_VERSION}",
            hint="Upgrade errdiag, or write the report again with this release.",
        )


def _validate(data: dict[str, Any]) -> Report:
    import pydantic

    if missing := [key for key in _REQUIRED if key not in data]:
        raise _NotAReport(f"it has no {missing[0]!r}")
    try:
        report = pydantic.TypeAdapter(Report).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise _NotAReport(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    numbers = [report.checked, report.failed, report.total or 0]
    for finding in report.findings:
        numbers += [finding.count, *finding.indices, *(finding.sample_indices or ())]
    if min(numbers) < 0:
        raise _NotAReport("it holds a negative count or index")
    return report
