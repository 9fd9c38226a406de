"""Describes a worker's crash or hang, from its exit status and faulthandler's dumps."""

from __future__ import annotations

import ast
import linecache
import re
import signal

from errdiag._core.failure import Failure, Location
from errdiag._core.text import clip
from errdiag._diagnose.classify import find_signature
from errdiag._diagnose.stacks import choose_locations, is_our_file, is_user_file
from errdiag._processes.process import WorkerProcess

_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first\):$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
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
    if not any(map(_has_user_frame, stacks)):  # it may be waiting for a DataLoader's worker
        for child in process.children():
            if any(map(_has_user_frame, theirs := _sample_stacks(process, child))):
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


def _sample_stacks(process: WorkerProcess, pid: int) -> list[Stack]:
    stacks: list[Stack] = []
    while len(stacks) < _HANG_SAMPLES:
        dump = process.request_dump(pid, patience=1.0 if pid == process.pid else 0.2)
        if not dump:
            break
        stacks.append(_telling_stack(dump, crashed=False))
        if not _has_user_frame(stacks[0]):
            break
    return stacks


def _telling_stack(dump: str, *, crashed: bool) -> Stack:
    """Of all threads: the one that crashed, else the one that fetches, else any of the user's."""
    parts = _THREAD.split(dump)
    threads = [
        (
            heading == "Current thread",
            [
                Location(_unescape(f), int(n), _unescape(name))
                for f, n, name in _FRAME.findall(text)
            ],
        )
        for heading, text in zip(parts[1::2], parts[2::2], strict=True)
    ]

    def rank(thread: tuple[bool, Stack]) -> tuple[bool, ...]:
        is_current, stack = thread
        fetches = any(is_our_file(frame.file) for frame in stack)
        return _has_user_frame(stack), crashed and is_current, fetches

    stack = max(threads, key=rank)[1] if threads else []
    return stack[:-1] if stack and stack[-1].file == "<string>" else stack  # our bootstrap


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
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return min(lines)
    loops = [
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.While | ast.For)
        and node.lineno <= min(lines) <= max(lines) <= (node.end_lineno or 0)
    ]
    return max(loops, default=min(lines))


def _has_user_frame(stack: Stack) -> bool:
    return any(is_user_file(frame.file) for frame in stack)


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
