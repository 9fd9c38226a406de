"""Finds and ends all the processes of a command, also those in sessions of their own."""

from __future__ import annotations

import contextlib
import signal
from collections import defaultdict
from collections.abc import Callable

import psutil


class Family:
    """A command's processes. `leader` gives the pid of the first, while that one runs."""

    def __init__(self, variable: str, value: str, leader: Callable[[], int | None]) -> None:
        self._marker, self._leader = (variable, value), leader

    def members(self) -> list[psutil.Process]:
        return members(*self._marker, self._leader())

    def freeze(self, unless: Callable[[], bool]) -> bool:
        """Stop all of it, and let it go on if `unless` then holds. Returns whether it stays so."""
        stopped = stop_all(*self._marker, self._leader())
        if not unless():
            return True
        for process in stopped:
            send(process, signal.SIGCONT)
        return False

    def kill(self) -> None:
        kill_all(*self._marker, self._leader())

    def send_to_the_eldest(self, number: int) -> None:
        found = self.members()
        pids = {member.pid for member in found}
        for member in found:
            with contextlib.suppress(psutil.Error):
                if member.ppid() not in pids:
                    send(member, number)


def members(variable: str, value: str, leader: int | None = None) -> list[psutil.Process]:
    """The living processes with that in their environment, `leader`, and their offspring."""
    found, children = [], defaultdict(list)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error), process.oneshot():
            if process.status() != psutil.STATUS_ZOMBIE:
                children[process.ppid()].append(process)
                if process.pid == leader or process.environ().get(variable) == value:
                    found.append(process)
    for process in found:
        found += [child for child in children.pop(process.pid, ()) if child not in found]
    return found


def stop_all(variable: str, value: str, leader: int | None = None) -> set[psutil.Process]:
    """Freeze the `members`, also those that they start meanwhile."""
    stopped: set[psutil.Process] = set()
    while new := set(members(variable, value, leader)) - stopped:
        for process in new:
            send(process, signal.SIGSTOP)
        stopped |= new
    return stopped


def kill_all(variable: str, value: str, leader: int | None = None) -> None:
    """All are stopped before any is killed, so that none can act on another's death."""
    for process in stop_all(variable, value, leader):
        send(process, signal.SIGKILL)


def send(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def work_done(process: psutil.Process) -> tuple[float, int]:
    """Its CPU seconds and the bytes that it has written, as far as the system tells."""
    seconds, written = 0.0, 0
    with contextlib.suppress(psutil.Error, AttributeError, ValueError):
        seconds = sum(process.cpu_times()[:2])
        written = process.io_counters().write_chars
    return seconds, written
