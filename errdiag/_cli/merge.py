"""`errdiag merge`."""

from __future__ import annotations

from typing import Annotated

from errdiag._cli.options import argument
from errdiag._cli.runner import Invocation, check_command
from errdiag._cli.scan import BadIndices, Repairs
from errdiag._core.report import Report


@check_command("scan")
def merge(
    call: Invocation,
    paths: Annotated[list[str], argument("REPORT...", "The JSON report of every shard.")],
    bad_indices: BadIndices = None,
    repair_list: Repairs = None,
) -> Report:
    """Join the reports of a sharded scan into the report of a single run.

    Example: errdiag merge shard-*.json
    """
    from errdiag._checks.dataset.results.merge import merge_shards

    return merge_shards(paths, bad_indices, repair_list)
