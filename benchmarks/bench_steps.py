"""A scan of healthy, donating train steps beside the plain loop.

Run as a script, it measures the replay instead: the table of docs/train-steps.md.
"""

from __future__ import annotations

import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import ERRDIAG, Job, Row, Run

MODEL = Path(__file__).with_name("transformer.py")
SCAN = [ERRDIAG, "scan", MODEL.name, "--format", "json"]


def lay_out(folder: Path, **settings: Any) -> None:
    shutil.copy(MODEL, folder)
    (folder / "settings.json").write_text(json.dumps(settings))


def rows(scratch: Path, scale: float) -> Iterator[Row]:
    steps = max(round(200 * scale), 2)
    lay_out(scratch, vocabulary=1000, width=96, layers=6, steps=steps, batch=8, length=64)
    last_losses: set[float] = set()

    def agrees(loss: float) -> bool:
        last_losses.add(loss)
        return max(last_losses) - min(last_losses) < 1e-3

    def scanned_all(run: Run) -> bool:
        report = run.report()
        is_whole = report["passed"] and report["checked"] == steps and not report["not_checked"]
        return is_whole and agrees(report["details"]["steps"]["loss"]["last"])

    def loop(name: str, *arguments: str) -> Job:
        command = [sys.executable, MODEL.name, *arguments]
        return Job(name, command, lambda run: run.exit_code == 0 and agrees(float(run.stdout)))

    scan = Job(f"{steps} donating steps of a six-layer transformer", SCAN, scanned_all)
    yield Row(scan, [(loop("a plain loop"), 1.1)], repeats=5, takes_turns=True)
    yield Row(scan, [(loop("the loop under checkify", "checkify"), None)], repeats=1)


def replay_cost() -> Iterator[str]:
    """Each row differs from the one before it by one more step with a NaN in its gradient."""
    line = next(n for n, text in enumerate(MODEL.read_text().splitlines(), 1) if "slope" in text)
    yield "| Steps with a NaN, of 8 | CPU time of the scan | Peak memory |\n|---|---|---|"
    for bad in ([], [3], [3, 6]):

        def is_right(run: Run, bad: list[int] = bad) -> bool:
            found = [(f["indices"], f["locations"][0]["line"]) for f in run.report()["findings"]]
            return found == [(bad, line)] * bool(bad)

        with tempfile.TemporaryDirectory() as name:
            size = {"vocabulary": 8000, "width": 256, "layers": 4, "batch": 8, "length": 128}
            lay_out(Path(name), **size, steps=8, bad_steps=bad)
            runs = [cost_of(Job("the scan", SCAN, is_right), Path(name)) for _ in range(3)]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        yield f"| {len(bad)} | {seconds:.1f} s | {peak / 1e6:,.0f} MB |"


def cost_of(job: Job, folder: Path) -> tuple[float, int]:
    """The CPU time of all its processes, which other work disturbs less, and the peak memory."""
    before = os.times()
    peak = job.run(folder).peak_bytes
    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system, peak


if __name__ == "__main__":
    for text in replay_cost():
        print(text, flush=True)
