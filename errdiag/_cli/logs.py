"""`errdiag logs`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from errdiag._cli.options import Flags, with_flags
from errdiag._cli.runner import run_check
from errdiag._core.monitor import Monitor
from errdiag._core.report import Report
from errdiag._settings import Config
from errdiag.errors import ConfigError


@with_flags()
def logs(
    flags: Flags,
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE_OR_DIR...",
            help="The logs of one job, plain or compressed. - or none is standard input.",
            show_default=False,
        ),
    ] = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Keep reading as the logs grow, until Ctrl-C."),
    ] = False,
    running: Annotated[
        bool,
        typer.Option("--running", help="The job has not ended, so its log may stop at any step."),
    ] = False,
) -> int:
    """Group the failures in a job's logs, and name the root cause.

    Example: errdiag logs slurm-1234.out
    """
    targets = paths or ["-"]

    def check(settings: Config, monitor: Monitor) -> Report:
        from errdiag._checks.logs import check_logs

        if not paths and (sys.stdin is None or sys.stdin.isatty()):
            raise ConfigError("no log was named", hint="Name files or folders, or pipe a log in.")
        return check_logs(targets, settings, monitor, follow=follow, running=running)

    return run_check("logs", targets, flags, check).exit_code
