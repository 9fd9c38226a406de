"""`errdiag merge`."""

from __future__ import annotations

from typing import Annotated

import typer

from errdiag._cli.options import Flags, with_flags
from errdiag._cli.runner import run_check
from errdiag._cli.scan import BadIndices
from errdiag._core.monitor import Monitor
from errdiag._core.report import Report
from errdiag._settings import Config


@with_flags()
def merge(
    flags: Flags,
    paths: Annotated[
        list[str], typer.Argument(metavar="REPORT...", help="The JSON report of every shard.")
    ],
    bad_indices: BadIndices = None,
) -> int:
    """Join the reports of a sharded scan into the report of a single run.

    Example: errdiag merge shard-*.json
    """

    def check(settings: Config, monitor: Monitor) -> Report:
        from errdiag._checks.dataset.results.bad_indices import BadIndexFile
        from errdiag._checks.dataset.results.merge import merge_shards

        if bad_indices is None:
            return merge_shards(paths).report
        return BadIndexFile(bad_indices, paths).write(merge_shards(paths))

    return run_check("scan", paths, flags, check, files=[bad_indices]).exit_code
