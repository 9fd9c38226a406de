"""Files in stored/ were written by the release that their name gives, and must always open."""

import shutil
from pathlib import Path

STORED = Path(__file__).parent / "stored"
EXPECTED = [("exception", [3, 23]), ("non-finite", [7]), ("schema-drift", [12])]


def findings(report):
    return [(finding["rule"], finding["indices"]) for finding in report["findings"]]


def test_a_resume_file_of_version_1(errdiag):
    shutil.copy(STORED / "rows.txt", "rows.py")
    shutil.copy(STORED / "resume-0.1.0.json", "progress")
    report = errdiag.report("scan", "rows.py", "--resume", "progress", exit=1)
    assert (findings(report), report["checked"]) == (EXPECTED, 30)
    assert report["notes"][0].startswith("Resumed")


def test_shard_reports_of_version_1(errdiag):
    report = errdiag.report("merge", *STORED.glob("shard-*-0.1.0.json"), exit=1)
    assert (findings(report), report["checked"]) == (EXPECTED, 30)
