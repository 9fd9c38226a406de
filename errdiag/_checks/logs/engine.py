"""Reads a job's logs to their end, or follows them, and makes the report."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence

from errdiag._blame.verdict import Verdict
from errdiag._checks.logs.advice import command_line
from errdiag._checks.logs.events import judge_logs
from errdiag._checks.logs.findings import findings_of
from errdiag._checks.logs.headline import headline, unfinished_headline
from errdiag._checks.logs.reading.job import JobLogs
from errdiag._checks.logs.reading.sources import STDIN
from errdiag._checks.logs.unfinished import unfinished
from errdiag._core.log_details import LogDetails
from errdiag._core.monitor import Monitor, Progress
from errdiag._core.report import Finding, Refusal, Report
from errdiag._core.text import counted
from errdiag._settings import Config
from errdiag.errors import ConfigError

_POLL_SECONDS = 0.1
_DISCOVERY_SECONDS = 2.0


def check_logs(
    targets: Sequence[str],
    config: Config,
    monitor: Monitor,
    *,
    follow: bool = False,
    running: bool = False,
) -> Report:
    """Read the logs of one job. With `follow`, read on until `monitor` asks to stop.

    The logs of a job that is followed, or said to be `running`, may stop short of their total.
    """
    if not targets:
        raise ConfigError(
            "no log was named", hint="Name files or folders, or - for standard input."
        )
    job = JobLogs(targets, config.error_handling.exception_location_traceback_depth, follow=follow)
    try:
        _read(job, monitor)
    finally:
        job.finish()
    if not monitor.stop_signal and not any(reader.skimmer.has_text for reader in job.readers):
        raise _nothing_to_read(job)
    return _report(job, monitor.stop_signal, running=running or follow)


def _read(job: JobLogs, monitor: Monitor) -> None:
    display = _Display(job, monitor)
    may_gain_files = job.follows and any(map(os.path.isdir, job.targets))
    job.discover()
    discovered = time.monotonic()
    while not monitor.stop_signal:
        with contextlib.closing(job.read()) as pieces:
            for _ in pieces:
                display.update()
                if monitor.stop_signal:
                    return
        if not may_gain_files and all(reader.is_done for reader in job.readers):
            return
        display.update()
        time.sleep(_POLL_SECONDS)
        if may_gain_files and time.monotonic() - discovered > _DISCOVERY_SECONDS:
            job.discover()
            discovered = time.monotonic()


class _Display:
    """Feeds the live table, and spends at most a tenth of the time on judging for it."""

    def __init__(self, job: JobLogs, monitor: Monitor) -> None:
        self._job, self._monitor = job, monitor
        self._findings: list[Finding] = []
        self._judged_lines = 0
        self._next_judgement = 0.0

    def update(self) -> None:
        if not self._monitor.wants_progress():
            return
        job, started = self._job, time.monotonic()
        if job.lines != self._judged_lines and started >= self._next_judgement:
            self._findings, self._judged_lines = findings_of(judge_logs(job.logs)), job.lines
            self._next_judgement = started + 10 * (time.monotonic() - started)
        sources = [reader.source for reader in job.readers]
        done = sum(source.position for source in sources)
        sizes = [source.size for source in sources if source.size is not None]
        verb = "Following" if job.follows else "Reading"
        self._monitor.show(
            Progress(
                activity=f"{verb} {counted(len(sources), 'log')}",
                unit="byte",
                done=done,
                total=None if job.follows or len(sizes) < len(sources) else max(sum(sizes), done),
                findings=self._findings,
            )
        )


def _nothing_to_read(job: JobLogs) -> ConfigError:
    what = "standard input" if job.targets == [STDIN] else ", ".join(job.targets[:3])
    if damage := job.damage():
        return ConfigError(damage, hint="Copy the file again.")
    if not job.readers:
        return ConfigError(
            f"there is no log in {what}", hint="Name the file that the job wrote to."
        )
    return ConfigError(
        f"{what} is empty",
        hint="Check where the job wrote its output. Python writes tracebacks to standard error.",
    )


def _report(job: JobLogs, signal: int | None, *, running: bool) -> Report:
    verdict = judge_logs(job.logs)
    findings = findings_of(verdict)
    failed = len({(case.output, case.position) for case in verdict.fatal})
    lead = headline(verdict, findings)
    if not (failed or running or signal or job.damage()) and (short := unfinished(job.logs)):
        findings, failed, lead = [short, *findings], 1, unfinished_headline(short)
    report = Report(
        command="logs",
        targets=job.targets,
        unit="line",
        checked=job.lines,
        failed=failed,
        not_checked=list(_not_checked(job, has_died=bool(failed))),
        headline=lead,
        findings=findings,
        details={"logs": _details(job, verdict)},
    )
    if signal:
        report.signal, report.complete, report.stop_reason = signal, False, "interrupted"
    elif damage := job.damage():
        report.complete, report.stop_reason = False, damage
        if not report.blocking:  # what killed a job is at the end of its log
            report.error = Refusal(damage, "Copy the file again, or unpack what there is of it.")
    else:
        report.total = report.checked
    return report


def _details(job: JobLogs, verdict: Verdict) -> LogDetails:
    root = verdict.root
    command = root.event.next_command if root else None
    return {
        "files": [{"path": r.log.path, "lines": r.skimmer.lines} for r in job.readers],
        "finished": any(log.liveness.finished for log in job.logs),
        "next_command": command_line(command) if command else None,
        "doubts": list(dict.fromkeys(root.doubts)) if root else [],
    }


def _not_checked(job: JobLogs, *, has_died: bool) -> Iterator[str]:
    if job.skipped:
        yield f"{counted(len(job.skipped), 'binary file')}, such as {job.skipped[0]}."
    if forgotten := sum(log.forgotten for log in job.logs):
        yield f"{counted(forgotten, 'further failure')}, of too many kinds to keep."
    if not has_died and not any(log.liveness.finished for log in job.logs):
        yield (
            "whether the job finished, which the logs do not say. One that hangs, or is killed "
            "with its launcher, leaves no trace."
        )
