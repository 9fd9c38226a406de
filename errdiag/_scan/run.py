"""A scan from start to end. Nothing here imports the user's code."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass

from errdiag._config import Config
from errdiag._files import StrPath, check_writable
from errdiag._monitor import Monitor
from errdiag._ranges import IndexSet
from errdiag._report import Report
from errdiag._scan.job import Job, split_target
from errdiag._scan.loading import LoadInterrupted, load_first
from errdiag._scan.map_scan import MapScan
from errdiag._scan.merge import shard_details
from errdiag._scan.protocol import Loaded
from errdiag._scan.reporting import EMPTY_HINT, conclude
from errdiag._scan.resume import ResumeFile
from errdiag._scan.selection import Shard, read_only, select, share_of, without
from errdiag._scan.state import Planner, ScanState, Scope
from errdiag._scan.step_scan import StepScan
from errdiag._scan.stream_scan import scan_stream
from errdiag._scan.supervision.pool import Pool
from errdiag._stacks import remember_start_directory
from errdiag.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ScanRequest:
    """What belongs to one run, and so has no place in a config file."""

    target: str
    bad_indices: StrPath | None = None
    resume: StrPath | None = None
    shard: str | None = None
    ray: str | None = None
    debug: bool = False
    find_step: bool = True


def run_scan(request: ScanRequest, config: Config, monitor: Monitor) -> Report:
    only = read_only(config.scan.only)
    shard = Shard.parse(request.shard) if request.shard is not None else None
    resume = ResumeFile(request.resume, shard) if request.resume is not None else None
    if request.bad_indices is not None:
        check_writable(request.bad_indices, "index list")
        if _is_same_file(request.bad_indices, split_target(request.target)[0]):
            message = f"--bad-indices {request.bad_indices} would overwrite the target"
            raise ConfigError(message, hint="Give the list a file of its own.")
    if request.debug and request.ray:
        raise ConfigError("--pdb cannot reach a worker under --ray", hint="Leave out one of them.")
    try:
        remember_start_directory()
    except OSError:
        raise ConfigError(
            "the working directory is gone", hint="Change into one that exists."
        ) from None
    paths = tuple(os.path.abspath(path) for path in sys.path)
    job = Job(request.target, config, os.getcwd(), paths, request.debug, request.find_step)

    def plan(loaded: Loaded) -> ScanState:
        state = _plan(loaded, job, only, shard, spread=request.ray is not None)
        if resume:
            resume.restore(state)
        return state

    try:
        if request.ray is None:
            state = _scan_here(job, plan, monitor)
        else:
            from errdiag._scan.cluster.driver import scan_on_ray

            state = scan_on_ray(request.ray, job, plan, monitor)
    except LoadInterrupted:
        report = Report(command="scan", targets=[request.target], complete=False)
        report.stop_reason, report.signal = "interrupted while loading", monitor.stop_signal
        return report
    if resume and monitor.stop_signal is None and state.error is None:
        resume.save(state, finished=True)
    if shard:
        state.details["shard"] = shard_details(state, shard)
        state.note(f"This is shard {shard}. `errdiag merge` gives the verdict on the whole.")
    result = conclude(state, monitor.stop_signal)
    if only and _is_same_file(request.bad_indices, (config.scan.only or "").removeprefix("@")):
        # The list is being checked again in place: what was not looked at stays on it.
        result.bad_indices.update(IndexSet.from_ranges(without(only, state.tally.done)))
    return result.write_bad_indices(request.bad_indices)


def _is_same_file(output: StrPath | None, other: str) -> bool:
    return output is not None and os.path.realpath(output) == os.path.realpath(other)


def _plan(
    loaded: Loaded, job: Job, only: list[range] | None, shard: Shard | None, *, spread: bool
) -> ScanState:
    info = loaded.info
    if info.length == 0 and info.is_indexed:
        raise ConfigError(f"nothing was checked: {info.name} is empty", hint=EMPTY_HINT)
    if (shard or spread) and info.style != "map":
        raise ConfigError(
            f"{'--shard' if shard else '--ray'} needs a map-style dataset, and {info.name} has to "
            "be run in order",
            hint="Scan a DataLoader's dataset as file.py:LOADER.dataset, a train step's with "
            "--no-step, and a stream in parts chosen by --arg.",
        )
    selection = select(only, job.config.scan, info)
    asked = share_of(selection, shard) if shard and selection else selection
    return ScanState(Scope(info, job.config, selection, job.find_step), asked)


def _scan_here(job: Job, plan: Planner, monitor: Monitor) -> ScanState:
    with contextlib.closing(Pool(job, monitor)) as pool:
        loaded, load_seconds = load_first(pool, monitor)
        state = plan(loaded)
        if loaded.info.style == "steps":
            StepScan(pool, state).run(monitor)
        elif loaded.info.style == "map":
            scan = MapScan(pool, state, loaded, load_seconds)
            scan.add(state.outstanding())
            while not scan.is_finished and state.tick(monitor):
                scan.advance()
            state.save_progress(True)
            scan.conclude()
        else:
            scan_stream(pool, state, monitor)
    return state
