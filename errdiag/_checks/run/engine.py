"""Runs a command under watch, and makes the report."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from errdiag._checks.run import store
from errdiag._checks.run.records import NodeRecord, Plan
from errdiag._checks.run.watch import Watch
from errdiag._core.monitor import Monitor
from errdiag._core.redaction import remember
from errdiag._core.report import Report
from errdiag._settings import Config
from errdiag.errors import ConfigError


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


def watch_command(request: RunRequest, config: Config, monitor: Monitor) -> Report:
    if not request.command:
        raise ConfigError("no command was named", hint="Write errdiag run -- python train.py.")
    for flag, number, least in (("steps", request.steps, 1), ("trace-step", request.trace_step, 0)):
        if number is not None and number < least:
            raise ConfigError(f"--{flag} cannot be {number}", hint=f"Set it to {least} or more.")
    # So that the value of `--token` is hidden even where the job prints it bare.
    words = [part for word in request.command for part in word.split("=", 1)]
    remember(dict(itertools.pairwise(words)))
    handling = config.error_handling
    plan = Plan(
        directory=os.getcwd(),
        depth=handling.exception_location_traceback_depth,
        steps=request.steps,
        trace_step=request.trace_step,
        is_trial=request.trace or request.steps is not None or request.trace_step is not None,
        error_handling=dataclasses.asdict(handling) if request.skip_bad_samples else None,
    )
    if not plan.is_trial:
        return start_once(request, plan, config, monitor)[1]
    from errdiag._checks.run.trial_run import TrialRun

    return TrialRun(request, config, monitor).run(plan)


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
