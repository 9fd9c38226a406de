"""Runs a command under the guard, for `--steps`, `--trace` and `--trace-step`."""

from __future__ import annotations

import dataclasses
import os
import secrets
import time

from errdiag._checks.run import store, trials
from errdiag._checks.run.records import NodeRecord, Plan
from errdiag._checks.run.starts import RunRequest, start_once
from errdiag._core.monitor import Monitor
from errdiag._core.report import Finding, Report
from errdiag._probes.guard.scratch import PREFIX, trial_scratch
from errdiag._settings import Config


class TrialRun:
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
            nodes, report = start_once(self._request, plan, self._config, self._monitor, tidy)
        trials.tidy_report(report)
        if plan.trace_step is not None:
            report.not_checked[:0] = trials.left_untraced(report, plan.trace_step)
        return nodes, report
