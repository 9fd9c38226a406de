"""Where a report goes: standard output in one format, and files in any."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from errdiag._cli.console import make_console, writing_to
from errdiag._cli.refusals import refused
from errdiag._core.files import check_output, is_stream, write_atomically
from errdiag._core.redaction import redacted
from errdiag._core.report import Refusal, Report
from errdiag._core.text import did_you_mean
from errdiag._render import FORMATS, is_report, render
from errdiag.errors import ConfigError, ErrdiagError


@dataclass
class Output:
    format: str = "table"
    files: list[tuple[str, str]] = field(default_factory=list)  # format and path
    results_on_stdout: bool = True

    def choose(self, format_name: str, reports: list[str], others: list[str]) -> None:
        """Take `--format` and `--report`, which may name none of the command's `others` files.

        The usable ones are kept even if another is refused: they get the refusal, so that no
        earlier run's pass is left in their place.
        """
        refusals = []
        for request in reports:
            try:
                self._add_file(request, others)
            except ConfigError as error:
                refusals.append(error)
        self.format = _known_format(format_name)
        if refusals:
            raise refusals[0]

    def _add_file(self, request: str, others: list[str]) -> None:
        name, _, path = request.partition("=")
        if path in ("", "-"):
            raise ConfigError(
                f"--report {request} does not name both a format and a file",
                hint="Write it as --report json=report.json, or print it with --format json.",
            )
        name, path = _known_format(name), os.path.expanduser(path)  # no shell expands `json=~/r`
        if (name, path) not in self.files:
            taken = [*others, *(other for _, other in self.files)]
            check_output(path, "report", partial(is_report, format_name=name), taken)
            self.files.append((name, path))

    def withdraw_earlier_reports(self, command: str, targets: list[str]) -> None:
        """If this run is killed, the verdict of the one before must not stand in for its own."""
        refusal = Refusal(
            "the check that writes this report is still running, or was killed",
            "Wait for it, or run it again.",
        )
        report = redacted(Report.refused(command, targets, refusal))
        for name, path in self.files:
            if not is_stream(path) and os.path.exists(path):
                _write(report, name, path)

    def deliver(self, report: Report) -> None:
        """Write and print `report`. If that fails, `report.error` says so, and so do the files."""
        known_error = report.error
        writes = [(path, partial(_write, report, name, path)) for name, path in self.files]
        done = [(path, write) for path, write in writes if _attempt(write, report)]
        _attempt(partial(self._print, report), report)
        if report.error is not known_error:
            for path, write in done:
                if not is_stream(path):
                    _attempt(write, report)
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


def _write(report: Report, format_name: str, path: str) -> None:
    write_atomically(path, [render(report, format_name)], "report")


def _attempt(step: Callable[[], None], report: Report) -> bool:
    """Whether `step` worked. Uncaught, an exception would exit with 1, like a finding."""
    try:
        step()
    except ErrdiagError as error:
        report.error = report.error or Refusal(error.message, error.hint)
    except Exception as error:
        report.error = report.error or refused(report.command, report.targets, error).error
    else:
        return True
    return False


def _known_format(name: str) -> str:
    known = name.strip().lower()
    if known not in FORMATS:
        hint = f"{did_you_mean(known, FORMATS)}Choose from {', '.join(FORMATS)}."
        raise ConfigError(f"there is no format {name!r}", hint=hint)
    return known
