"""Where a report goes: standard output in one format, and files in any."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from errdiag._cli.console import make_console, writing_to
from errdiag._files import check_writable, write_atomically
from errdiag._render import FORMATS, render
from errdiag._report import Refusal, Report
from errdiag.errors import ConfigError, ErrdiagError


@dataclass
class Output:
    format: str = "table"
    files: list[tuple[str, str]] = field(default_factory=list)  # format and path
    results_on_stdout: bool = True

    def choose(self, format_name: str, reports: list[str]) -> None:
        """Take `--format` and `--report`. What was accepted before a refusal still gets it."""
        self.format = _known_format(format_name)
        for request in reports:
            name, _, path = request.partition("=")
            if not path:
                raise ConfigError(
                    f"--report {request} does not name both a format and a path",
                    hint="Write it as --report json=report.json.",
                )
            name = _known_format(name)
            check_writable(path, "report")
            self.files.append((name, path))

    def deliver(self, report: Report) -> None:
        """Write and print `report`. If that fails, `report.error` says so."""
        for name, path in self.files:
            try:
                write_atomically(path, [render(report, name)], "report")
            except ErrdiagError as error:
                report.error = report.error or Refusal(error.message, error.hint)
        try:
            self._print(report)
        except ErrdiagError as error:
            report.error = report.error or Refusal(error.message, error.hint)
        if report.error:
            from errdiag._render.table import print_refusal

            with writing_to(sys.stderr):
                print_refusal(make_console(sys.stderr), report.error)

    def _print(self, report: Report) -> None:
        stream = sys.stdout if self.results_on_stdout else sys.stderr
        with writing_to(stream):
            if self.format == "table":
                from errdiag._render.table import print_report

                print_report(make_console(stream), report)
            else:  # these formats are UTF-8 in every locale
                stream.flush()
                stream.buffer.write(render(report, self.format).encode("utf-8", "backslashreplace"))


def _known_format(name: str) -> str:
    if name.lower() not in FORMATS:
        raise ConfigError(f"there is no format {name!r}", hint=f"Choose from {', '.join(FORMATS)}.")
    return name.lower()
