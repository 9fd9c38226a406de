"""Times long jobs in short turns, so that a machine whose speed drifts treats them alike.

Each has the whole machine for its turn, and is stopped during the others'. Its time is the sum of
its turns.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import psutil
from harness import ENVIRONMENT, Job, Run

TURN_SECONDS = 0.2


def in_turns(jobs: Sequence[Job], folder: Path) -> list[Run]:
    with contextlib.ExitStack() as stack:
        players = [stack.enter_context(contextlib.closing(_Player(job, folder))) for job in jobs]
        waiting = deque(players)
        while waiting:
            if (player := waiting.popleft()).take_a_turn():
                waiting.append(player)
        return [player.result() for player in players]


class _Player:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        self._ended = threading.Event()
        self._stopped: list[psutil.Process] = []
        self._seconds = 0.0

    def take_a_turn(self) -> bool:
        """Whether it needs another."""
        started = time.perf_counter()
        if self._process is None:
            self._start()
        for process in reversed(self._stopped):  # or a job would queue behind its waking parent
            with contextlib.suppress(psutil.Error):
                process.resume()
        has_ended = self._ended.wait(TURN_SECONDS)
        self._stopped = [] if has_ended else self._members()
        for process in self._stopped:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        self._seconds += time.perf_counter() - started
        return not has_ended

    def result(self) -> Run:
        assert self._process
        stdout, stderr = (stream.read() for stream in self._streams if not stream.seek(0))
        return self._job.verified(Run(self._process.returncode, stdout, self._seconds, 0), stderr)

    def close(self) -> None:
        for process in self._members():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for stream in self._streams:
            stream.close()

    def _start(self) -> None:
        self._process = process = subprocess.Popen(
            self._job.command,
            cwd=self._folder,
            env=os.environ | ENVIRONMENT,
            stdout=self._streams[0],
            stderr=self._streams[1],
        )
        threading.Thread(target=lambda: (process.wait(), self._ended.set()), daemon=True).start()

    def _members(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process and self._process.returncode is None:
                leader = psutil.Process(self._process.pid)
                return [leader, *leader.children(recursive=True)]
        return []
