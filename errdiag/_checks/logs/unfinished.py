"""The failure of a job whose logs break off with no word of why."""

from __future__ import annotations

from collections.abc import Sequence

from errdiag._checks.logs.incident import evidence_at, quoted
from errdiag._checks.logs.parsers.log import Log
from errdiag._checks.logs.parsers.progress import furthest_short
from errdiag._core.failure import Failure
from errdiag._core.report import Finding
from errdiag._diagnose.grouping import to_finding


def unfinished(logs: Sequence[Log]) -> Finding | None:
    if any(log.liveness.finished and not log.progress.current() for log in logs):
        return None
    if not (short := furthest_short([log.progress for log in logs])):
        return None
    progress, count = short
    message = f"The log stops at {count.unit} {count.done:,} of {count.total:,}."
    finding = to_finding(Failure("unfinished", message))
    path = next(log.path for log in logs if log.progress is progress)
    finding.evidence = [evidence_at(path, quoted(count.line))]
    finding.root_cause = False
    return finding
