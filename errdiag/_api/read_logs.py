"""`errdiag.read_logs`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from errdiag._api import ConfigSource, make_gate, resolve_config
from errdiag._failure import Severity
from errdiag._files import StrPath
from errdiag._logs import check_logs
from errdiag._monitor import Monitor
from errdiag._report import Report
from errdiag.errors import RunError


def read_logs(
    paths: StrPath | Iterable[StrPath],
    *,
    running: bool = False,
    max_failures: int | None = None,
    fail_on: Severity | None = None,
    ignore: Sequence[str] = (),
    baseline: StrPath | None = None,
    config: ConfigSource = None,
) -> Report:
    """Group the failures in the logs of one job and name the root cause, as `errdiag logs` does.

    Args:
        paths: A log file or a folder of them, or several. `-` is standard input.
        running: The job has not ended, so a log that stops short of its total is no failure.
        max_failures: Pass with up to this many failures.
        fail_on: With "warning", a failure that the job survived fails the report too.
        ignore: Rule ids and fingerprints to tolerate.
        baseline: A JSON report; only what is new since then fails.
        config: The path of a config file, or an `ErrorHandlingConfig`. No file is read otherwise.

    Returns:
        The report. Its `headline` says what happened in one sentence, and the root cause, if the
        logs single one out, is `findings[0]`.

    Raises:
        errdiag.errors.ErrdiagError: If the logs are missing, empty, binary or unreadable.
    """
    settings = resolve_config(config)
    gate = make_gate(
        settings,
        "logs",
        max_failures=max_failures,
        fail_on=fail_on,
        ignore=ignore,
        baseline=baseline,
    )
    targets = [paths] if isinstance(paths, str | os.PathLike) else paths
    report = check_logs(
        [os.fsdecode(path) for path in targets], settings, Monitor(), running=running
    )
    if report.error:
        raise RunError(report.error.message, hint=report.error.hint)
    return gate.apply(report)
