"""Starts a command once under watch, and makes the report of that start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from errdiag._checks.run import store
from errdiag._checks.run.records import NodeRecord, Plan
from errdiag._checks.run.watch import Watch
from errdiag._core.monitor import Monitor
from errdiag._core.report import Report
from errdiag._settings import Config


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """What one call asks for, and a config file cannot."""

    command: Sequence[str]
    steps: int | None = None
    trace: bool = False
    trace_step: int | None = None
    skip_bad_samples: bool = False
    folder: str | None = None
    stdout_to_stderr: bool = False


def start_once(
    request: RunRequest,
    plan: Plan,
    config: Config,
    monitor: Monitor,
    tidy: Callable[[list[NodeRecord]], None] = lambda _: None,
) -> tuple[list[NodeRecord], Report]:
    """One start of the command."""
    folder = request.folder
    watch = Watch(
        request.command,
        plan,
        config,
        monitor,
        folder=folder,
        stdout_to_stderr=request.stdout_to_stderr,
    )
    tidy(nodes := watch.run())
    from errdiag._checks.run.reporting import build_report, interrupted  # loaded while it ran

    def output_of(node: NodeRecord) -> bytes:
        return (
            store.read_output(folder, node)
            if folder and node is not watch.node
            else watch.relay.tail()
        )

    report = build_report(nodes, output_of, plan.depth)
    report.details["curves"] = watch.curves
    interrupted(report, watch.node)
    return nodes, report
