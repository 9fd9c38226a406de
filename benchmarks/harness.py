"""Times whole processes, and checks their answers."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ERRDIAG = str(Path(sys.executable).with_name("errdiag"))
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}

# A child starts with its parent's peak memory on record, so a small process does the measuring.
_MEASURE = """
import os, resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.call(sys.argv[2:])
seconds = time.perf_counter() - started
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
open(sys.argv[1], "w").write(f"{code} {seconds} {peak * (1 if sys.platform == 'darwin' else 1024)}")
"""


@dataclass(frozen=True)
class Run:
    exit_code: int
    stdout: str
    seconds: float
    peak_bytes: int  # of the largest single process

    def report(self) -> dict[str, Any]:
        return json.loads(self.stdout)


@dataclass(frozen=True)
class Job:
    """A command, and the test that its answer is right."""

    name: str
    command: Sequence[str | Path]
    is_right: Callable[[Run], bool] = lambda run: run.exit_code == 0

    def run(self, folder: Path) -> Run:
        with tempfile.NamedTemporaryFile("r") as figures:
            process = subprocess.run(
                [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, self.command)],
                cwd=folder,
                env=os.environ | ENVIRONMENT,
                capture_output=True,
                text=True,
            )
            code, seconds, peak = figures.read().split()
        return self.verified(
            Run(int(code), process.stdout, float(seconds), int(peak)), process.stderr
        )

    def verified(self, run: Run, stderr: str) -> Run:
        if not self.is_right(run):
            output = run.stdout[-1500:] + stderr[-1500:]
            raise SystemExit(f"{self.name} gave a wrong answer (exit {run.exit_code}):\n{output}")
        return run


@dataclass(frozen=True)
class Row:
    """Our job beside its peers, each with the ratio that we must not exceed, or None."""

    ours: Job
    peers: Sequence[tuple[Job, float | None]]
    repeats: int = 3  # more for a short job, or a ratio that is close to its limit
    takes_turns: bool = False  # see turns.py; for long jobs that differ by a few per cent


@dataclass(frozen=True)
class Growth:
    """One job at the usual size and at ten times it, with the limits on the larger one's peak."""

    name: str
    usual: Job
    tenfold: Job
    peak_limit_bytes: int | None = None
    peak_limit_ratio: float | None = None
