"""Describes a worker's crash or hang, from its exit status and faulthandler's dumps."""

from __future__ import annotations

import signal

from errdiag._core.failure import Failure, Location
from errdiag._core.text import clip
from errdiag._diagnose.classify import find_signature
from errdiag._diagnose.source_loops import loops_in
from errdiag._diagnose.stack_text import Dump
from errdiag._diagnose.stacks import (
    choose_locations,
    has_user_frame,
    is_our_file,
    is_user_file,
    within_the_worker,
)
from errdiag._processes.process import WorkerProcess

_HANG_SAMPLES = 12
_OUTPUT_LINES = 6
_KILLED = (
    "Something killed the process; usually it is the kernel, when memory runs out. Look at the "
    "size of this item, and at `dmesg` or the job's memory limit."
)

Stack = list[Location]  # innermost first


def describe_crash(process: WorkerProcess, status: int, depth: int) -> Failure:
    if status < 0:
        kind = _signal_name(-status)
        message = f"the worker was killed by {kind} ({signal.strsignal(-status)})"
    else:
        kind = f"status {status}"
        message = f"the worker exited with status {status}, and raised nothing"
    output = tidy_output(process.last_output())
    known = find_signature(output) if output else None
    return Failure(
        "crash",
        message,
        locations=choose_locations(_telling_stack(process.take_dump(), crashed=True), depth),
        category=known.category if known else None,
        hint=str(known.hint) if known else _KILLED if status == -signal.SIGKILL else None,
        kind=kind,
        output=output,
    )


def describe_hang(process: WorkerProcess, seconds: float, depth: int) -> Failure:
    stacks = _sample_stacks(process, process.pid)
    if not any(map(has_user_frame, stacks)):  # it may be waiting for a DataLoader's worker
        for child in process.children():
            if any(map(has_user_frame, theirs := _sample_stacks(process, child))):
                stacks = theirs
                break
    return Failure(
        "hang",
        f"no result after {seconds:g} s",
        locations=choose_locations(_common_stack(stacks), depth),
        output=tidy_output(process.last_output()),
    )


def is_importing(process: WorkerProcess) -> bool:
    stack = _telling_stack(process.request_dump(process.pid, patience=0.5), crashed=False)
    return any(frame.file.startswith("<frozen importlib") for frame in stack)


def tidy_output(output: str) -> str | None:
    """The last few lines, of which a progress bar counts for one."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n")]
    kept = [clip(line, 300) for line in lines if line.strip()][-_OUTPUT_LINES:]
    return "\n".join(kept) or None


def _sample_stacks(process: WorkerProcess, pid: int | None) -> list[Stack]:
    stacks: list[Stack] = []
    while len(stacks) < _HANG_SAMPLES:
        dump = process.request_dump(pid, patience=1.0 if pid == process.pid else 0.2)
        if not dump:
            break
        stacks.append(_telling_stack(dump, crashed=False))
        if not has_user_frame(stacks[0]):
            break
    return stacks


def _telling_stack(dump: str, *, crashed: bool) -> Stack:
    """Of all threads: the one that crashed, else the one that fetches, else any of the user's."""
    parsed = Dump.of(dump)

    def rank(stack: Stack) -> tuple[bool, ...]:
        fetches = any(is_our_file(frame.file) for frame in stack)
        return (
            has_user_frame(within_the_worker(stack)),
            crashed and stack is parsed.current,
            fetches,
        )

    return within_the_worker(max(parsed.threads, key=rank, default=[]))


def _common_stack(stacks: list[Stack]) -> Stack:
    """An endless loop is caught at another line each time; its first line stands for them all."""
    outer_first = [[f for f in reversed(stack) if is_user_file(f.file)] for stack in stacks]
    outer_first = [stack for stack in outer_first if stack]
    if not outer_first:
        return stacks[0] if stacks else []
    common: Stack = []
    for frames in zip(*outer_first, strict=False):
        first = frames[0]
        if any((f.file, f.function) != (first.file, first.function) for f in frames):
            break
        lines = {frame.line for frame in frames}
        if len(lines) > 1:
            common.append(Location(first.file, _loop_around(first.file, lines), first.function))
            break
        common.append(first)
    return common[::-1] or stacks[0]


def _loop_around(file: str, lines: set[int]) -> int:
    loops = [
        node.lineno
        for node in loops_in(file)
        if node.lineno <= min(lines) <= max(lines) <= (node.end_lineno or 0)
    ]
    return max(loops, default=min(lines))


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
