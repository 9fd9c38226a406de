"""Runs a command under watch, and makes the report."""

from __future__ import annotations

import dataclasses
import itertools
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from errdiag._checks.run import store, trials
from errdiag._checks.run.records import NodeRecord, Plan
from errdiag._checks.run.watch import Watch
from errdiag._core.monitor import Monitor
from errdiag._core.redaction import remember
from errdiag._core.report import Finding, Report
from errdiag._probes.guard.scratch import PREFIX, trial_scratch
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
        return _start(request, plan, config, monitor)[1]
    return _TrialRun(request, config, monitor).run(plan)


class _TrialRun:
    """One start of the command under the guard, or two for `--trace`."""

    def __init__(self, request: RunRequest, config: Config, monitor: Monitor) -> None:
        self._request, self._config, self._monitor = request, config, monitor
        self._started = time.time()

    def run(self, plan: Plan) -> Report:
        request = self._request
        plan.ends_at_a_fault = request.trace or request.trace_step is not None
        may_start_again = request.trace and request.trace_step is None
        if may_start_again:
            plan.seed = secrets.randbits(31) + 1
            plan.environment = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", str(plan.seed))}
        nodes, first = self._start(plan, 1)
        is_stopped = any(node.signal for node in nodes) or self._monitor.stop_signal
        fault = trials.finding_to_trace(first, nodes) if may_start_again else None
        return first if fault is None or is_stopped else self._trace(plan, nodes, first, fault)

    def _trace(self, plan: Plan, nodes: list[NodeRecord], first: Report, fault: Finding) -> Report:
        step, resumed = fault.indices[0], trials.resumed_from(nodes)
        self._monitor.say(f"errdiag: starting the command a second time, to trace step {step:,}.")
        plan = dataclasses.replace(plan, trace_step=step, resumed_from=resumed)
        nodes, second = self._start(plan, 2, is_warning=fault.severity == "warning")
        has_moved = trials.resumed_from(nodes) != resumed
        if trials.has_traced(fault, second) and not has_moved:
            second.notes.insert(
                0, f"errdiag started the command a second time to trace step {step:,}."
            )
            return second
        if second.signal:
            why = "was interrupted"
        elif has_moved:
            why = "resumed from somewhere else than the first"
        elif any(found.rule == fault.rule and found.indices for found in second.findings):
            why = "failed elsewhere, or by no operation that errdiag can see"
        else:
            why = "did not fail in the same way"
        sentence = f"The operation and the sample: errdiag could not trace step {step:,}, as a "
        first.not_checked.insert(0, f"{sentence}second start of the command {why}.")
        return first

    def _start(
        self, plan: Plan, number: int, *, is_warning: bool = False
    ) -> tuple[list[NodeRecord], Report]:
        def tidy(nodes: list[NodeRecord]) -> None:
            trials.tidy_records(nodes, is_warning=is_warning)

        folder = self._request.folder
        if folder:
            store.make_folder(folder)
        shared = os.path.join(folder, f"{PREFIX}{number}") if folder else None
        with trial_scratch(self._started, shared) as variables:
            plan = dataclasses.replace(plan, environment=plan.environment | variables)
            nodes, report = _start(self._request, plan, self._config, self._monitor, tidy)
        trials.tidy_report(report)
        if plan.trace_step is not None:
            report.not_checked[:0] = trials.left_untraced(report, plan.trace_step)
        return nodes, report


def _start(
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
