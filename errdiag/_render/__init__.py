"""Reports as text. A new format is one module with `render(report) -> str`, and one entry here."""

from __future__ import annotations

import importlib

from errdiag._report import Report

#: Modules are named, not imported: a command loads only the format that it prints.
FORMATS = {
    "table": "table",
    "json": "json_report",
    "junit": "junit",
    "sarif": "sarif",
    "github": "github",
    "markdown": "markdown",
}


def render(report: Report, format_name: str) -> str:
    text: str = importlib.import_module(f"errdiag._render.{FORMATS[format_name]}").render(report)
    return text
