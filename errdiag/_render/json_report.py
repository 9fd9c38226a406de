"""The JSON report."""

from __future__ import annotations

import json
import math
from typing import Any

from errdiag._core.report import Report
from errdiag._core.text import CI_COMMAND, encodable

MARK = r'\s*\{(?=.*"schema_version": ?\d)(?=.*"tool_version": ?")(?=.*"not_checked": ?\[)'


def render(report: Report) -> str:
    return to_json(report.to_dict())


def to_json(data: Any) -> str:
    """ASCII text that is strict JSON, and holds nothing that a CI runner would act on."""
    return CI_COMMAND.sub(r"#\\u0023", _dump(data, "")) + "\n"  # no line starts with a colon


def _dump(value: Any, indent: str) -> str:
    """Indented JSON in which a list of numbers takes one line, however long it is."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = (f"{inner}{_dump(str(k), '')}: {_dump(v, inner)}" for k, v in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list | tuple):
        if not any(isinstance(item, dict | list | tuple | str) for item in value):
            return "[" + ", ".join(_dump(item, "") for item in value) + "]"
        return "[\n" + ",\n".join(inner + _dump(item, inner) for item in value) + f"\n{indent}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"  # JSON has no NaN
    return json.dumps(encodable(value) if isinstance(value, str) else value)
