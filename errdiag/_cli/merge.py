"""`errdiag merge`."""

from __future__ import annotations

from typing import Annotated

import typer

from errdiag._cli import options
from errdiag._cli.runner import run_check
from errdiag._cli.scan import BadIndices
from errdiag._config import Config
from errdiag._monitor import Monitor
from errdiag._report import Report


def merge(
    paths: Annotated[
        list[str], typer.Argument(metavar="REPORT...", help="The JSON report of every shard.")
    ],
    config: options.ConfigFile = None,
    format_name: options.Format = "table",
    reports: options.Reports = None,
    bad_indices: BadIndices = None,
    max_failures: options.MaxFailures = None,
    fail_on: options.FailOn = None,
    ignore: options.Ignore = None,
    baseline: options.Baseline = None,
) -> int:
    """Join the reports of a sharded scan into the report of a single run.

    Example: errdiag merge shard-*.json
    """

    def check(settings: Config, monitor: Monitor) -> Report:
        from errdiag._scan.bad_indices import BadIndexFile
        from errdiag._scan.merge import merge_shards

        if bad_indices is None:
            return merge_shards(paths).report
        return BadIndexFile(bad_indices, paths).write(merge_shards(paths))

    flags = options.SharedFlags(
        config, format_name, reports, True, max_failures, fail_on, ignore, baseline
    )
    return run_check("scan", paths, flags, check, files=[bad_indices]).exit_code
