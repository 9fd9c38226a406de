"""An error that the device reports at a later line. test_gpu.py has the same on a real one."""

import pytest

DEVICE = """
import os
pending = False
def launch(is_bad):
    global pending
    if is_bad:
        print("Indexing.cu:1: lookup: block: [0,0,0], thread: [5,0,0] Assertion `i < n` failed.")
        pending = True
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        wait()
def wait():
    if pending:
        raise RuntimeError("CUDA error: device-side assert triggered")
"""
TRAIN = """
import os, sys
sys.path.append(os.path.abspath("site-packages"))
import device, numpy as np
dataset = list(range(6))
def init_state():
    return np.zeros(1)
def train_step(seen, index):
    device.launch({first})  # first
    device.launch({second})  # second
    device.wait()  # wait
    return seen + 1, seen[0] + 1
"""


def scan(errdiag, first, second="False", *options):
    errdiag.write("site-packages/device.py", DEVICE)
    errdiag.write("train.py", TRAIN.format(first=first, second=second))
    return errdiag.report("scan", "train.py", *options, exit=1)


def blamed(report):
    return [
        (found["locations"][0]["source"].rpartition("# ")[2], found["indices"])
        for found in report["findings"]
    ]


def test_each_gets_the_line_that_launched_it(errdiag):
    report = scan(errdiag, "index in (1, 5)", "index == 3")
    assert blamed(report) == [("first", [1, 5]), ("second", [3])]
    assert report["findings"][0]["context"]["assertion"] == "i < n"
    assert [point["loss"] for point in report["details"]["steps"]["curve"]] == [1, None] * 3
    assert (report["checked"], report["complete"]) == (6, True)


def test_one_that_needs_the_state(errdiag):
    assert blamed(scan(errdiag, "seen[0] == 2")) == [("first", [2, 5])]


def test_when_the_scan_stops_at_the_first_failure(errdiag):
    report = scan(errdiag, "index == 2", "False", "--no-enabled")
    assert (blamed(report), report["checked"]) == ([("first", [2])], 3)


@pytest.mark.parametrize(
    ("again", "options"),
    [("False", []), ("os.abort()", []), ("True", ["--replay-timeout", "0"])],
)
def test_one_that_is_not_repeated_gets_no_wrong_line(errdiag, again, options):
    fault = f"index == 2 and ({again} if 'CUDA_LAUNCH_BLOCKING' in os.environ else True)"
    report = scan(errdiag, fault, "False", *options)
    assert blamed(report) == [("def train_step(seen, index):", [2])]
    assert report["findings"][0]["context"]["reported_at"].endswith("train.py:10")
    assert report["checked"] == 6
