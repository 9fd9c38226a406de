"""Mangled input and endless failures end in a report or a refusal, in bounded memory."""

import subprocess
import sys
from pathlib import Path

from checks.logs.log_kit import fault, gist, hello, read, steps, traceback, watchdog


def test_fuzzing():
    script = Path(__file__).with_name("fuzz.py")
    process = subprocess.run([sys.executable, script, "150"], capture_output=True, text=True)
    assert process.stdout.startswith("150 inputs"), process.stderr[-3000:]


def test_a_flood_of_distinct_failures_does_not_drown_the_fatal_one(tmp_path):
    floods = (traceback("OSError: x", ("/job/a.py", line, "f", "g()")) for line in range(500))
    report = read(tmp_path, *([*flood, *steps(0, 1)] for flood in floods), fault())
    assert gist(report)[0] == "root KeyError model.py:7"
    kept = sum(finding.count for finding in report.findings[1:])
    assert kept <= 400
    assert report.not_checked == [f"{500 - kept} further failures, of too many kinds to keep."]


def test_one_silent_rank_among_two_thousand(tmp_path):
    report = read(tmp_path, hello(2048), *(watchdog(r) for r in range(2048) if r != 1234))
    assert gist(report)[0] == "root hang 1234"
    assert len(report.findings[1].ranks) == 2047
