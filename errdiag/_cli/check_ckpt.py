"""`errdiag check-ckpt`."""

from __future__ import annotations

from typing import Annotated

import typer

from errdiag._cli import options
from errdiag._cli.runner import run_check
from errdiag._config import Config
from errdiag._monitor import Monitor
from errdiag._report import Report
from errdiag.errors import NotImplementedFeatureError


def check_ckpt(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    config: options.ConfigFile = None,
    format_name: options.Format = "table",
    reports: options.Reports = None,
    quiet: options.Quiet = False,
    max_failures: options.MaxFailures = None,
    fail_on: options.FailOn = None,
    ignore: options.Ignore = None,
    baseline: options.Baseline = None,
) -> int:
    def check(settings: Config, monitor: Monitor) -> Report:
        raise NotImplementedFeatureError("check-ckpt is not implemented")

    flags = options.SharedFlags(
        config, format_name, reports, quiet, max_failures, fail_on, ignore, baseline
    )
    return run_check("check-ckpt", [path], flags, check).exit_code
