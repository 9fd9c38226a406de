"""The JSON report."""

from __future__ import annotations

import json
import math
from typing import Any

from errdiag._report import Report
from errdiag._text import encodable


def render(report: Report) -> str:
    return _dump(report.to_dict(), "") + "\n"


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
