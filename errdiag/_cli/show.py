"""`errdiag show`."""

from __future__ import annotations

from typing import Annotated

from errdiag._cli.options import argument, flag
from errdiag._cli.output import Output
from errdiag._core.redaction import redacted
from errdiag._core.report import Report
from errdiag._render import FORMATS, render
from errdiag.errors import ConfigError


def show(
    path: Annotated[str, argument("REPORT", "A JSON report, or - for standard input.")],
    format: Annotated[
        str, flag("--format", "FORMAT", None, f"What to print: {', '.join(FORMATS)}.")
    ] = "table",
    reports: Annotated[
        list[str] | None, flag("--report", "FORMAT=PATH", None, "Also write a file. Repeatable.")
    ] = None,
) -> int:
    """Render a stored JSON report in any format. It exits as the stored command did.

    Example: errdiag show report.json --report html=report.html
    """
    from errdiag._core.stored_report import read_report

    output = Output()
    output.choose(format, reports or [], [path])
    report = redacted(read_report("/dev/stdin" if path == "-" else path, "report"))
    for format_name in {output.format, *(name for name, _ in output.files)}:
        _check_details(report, format_name, path)
    output.deliver(report)
    return report.exit_code


def _check_details(report: Report, format_name: str, path: str) -> None:
    """`details` differ by release, so only a renderer can tell whether it has what it needs."""
    try:
        render(report, format_name)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(
            f"the details of the report {path} cannot be read ({type(error).__name__}: {error})",
            hint="Write the report again, or upgrade errdiag if a later one wrote it.",
        ) from None
