"""How many workers this machine can carry."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re

MOST_WORKERS = 8


def default_workers(memory_each: int) -> int:
    """One for each core that we may use, if there is memory for as many copies of the dataset."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [MOST_WORKERS, cores or 1]
    if len(quota := _numbers("/sys/fs/cgroup/cpu.max")) == 2:
        limits.append(math.ceil(quota[0] / quota[1]))
    if (free := free_memory(memory_each)) is not None:
        limits.append(1 + int(0.6 * free / max(memory_each, 1)))
    return max(min(limits), 1)


def free_memory(in_use: int = 0) -> int | None:
    """What the machine has left, or what our limit leaves beside `in_use`. Known on Linux only."""
    free = [kib * 1024 for kib in _numbers("/proc/meminfo", r"MemAvailable:\s*(\d+)")]
    return min(free + [allowed - in_use for allowed in _memory_limits()], default=None)


def private_memory(pid: int | None) -> int | None:
    """A process's resident bytes, less the pages of files, which the kernel can take back."""
    # As bytes, since a training process pays for each look.
    path = f"/proc/{pid}/statm"
    with contextlib.suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
        _, resident, of_files, *_ = map(int, file.read(256).split())
        return (resident - of_files) * mmap.PAGESIZE if resident else None
    return None


def _memory_limits() -> list[int]:
    """Those of our control group and its parents, such as a container's or a Slurm job's."""
    limits = _numbers("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    group = next(iter(re.findall(r"^0::(.*)", _read("/proc/self/cgroup"), re.M)), "")
    parts = group.split("/")
    for depth in range(len(parts)):
        limits += _numbers(f"/sys/fs/cgroup{'/'.join(parts[: depth + 1])}/memory.max")
    return limits


def _numbers(path: str, pattern: str = r"\d+") -> list[int]:
    return [int(number) for number in re.findall(pattern, _read(path))]


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read()
    return ""
