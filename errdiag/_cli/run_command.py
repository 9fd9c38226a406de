"""`errdiag run`."""

from __future__ import annotations

from typing import Annotated

from errdiag._cli.job_monitor import JobMonitor
from errdiag._cli.options import argument, flag
from errdiag._cli.runner import Invocation, check_command
from errdiag._core.report import Report
from errdiag._settings.setting import Panel

_TRACE = "Find the operation and the sample behind a NaN or an exception. This starts the "
_TRACE += "command a second time, except under JAX."


@check_command("run", "run", "error_handling", monitor=JobMonitor)
def run_command(
    call: Invocation,
    command: Annotated[list[str], argument("-- COMMAND...", "Any training command, unchanged.")],
    steps: Annotated[
        int | None, flag("--steps", "N", Panel.TRIAL, "A preflight: end the job after N steps.")
    ] = None,
    trace: Annotated[bool, flag("--trace", None, Panel.TRIAL, _TRACE)] = False,
    trace_step: Annotated[
        int | None, flag("--trace-step", "N", Panel.TRIAL, "The same in one start, at step N.")
    ] = None,
    skip_bad_samples: Annotated[
        bool, flag("--skip-bad-samples", None, Panel.JOB, "Replace samples that raise, and say so.")
    ] = False,
    dir: Annotated[
        str | None, flag("--dir", "DIR", Panel.JOB, "Keep records in a folder that nodes share.")
    ] = None,
) -> Report:
    """Watch a training command, and name the rank, step, line and sample of its fault.

    Example: errdiag run -- torchrun --nproc-per-node 8 train.py --lr 3e-4
    """
    from errdiag._checks.run.engine import watch_command
    from errdiag._checks.run.starts import RunRequest

    request = RunRequest(
        command=command,
        steps=steps,
        trace=trace,
        trace_step=trace_step,
        skip_bad_samples=skip_bad_samples,
        folder=dir,
        stdout_to_stderr=call.output.format != "table",
    )
    return watch_command(request, call.config, call.monitor)
