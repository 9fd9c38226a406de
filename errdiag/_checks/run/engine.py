"""Checks what `errdiag run` is asked for, and runs the command plainly or as a trial."""

from __future__ import annotations

import dataclasses
import itertools
import os

from errdiag._checks.run.records import Plan
from errdiag._checks.run.starts import RunRequest, start_once
from errdiag._core.monitor import Monitor
from errdiag._core.redaction import remember
from errdiag._core.report import Report
from errdiag._settings import Config
from errdiag.errors import ConfigError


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
