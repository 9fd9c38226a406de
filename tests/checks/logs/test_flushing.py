"""Real scripts whose printed steps reach the log only after their error."""

import subprocess
import sys

import pytest
from checks.logs.log_kit import (
    LOOP,
    MODEL,
    TOP,
    UPLOAD,
    caught,
    fault,
    gist,
    read,
    steps,
    traceback,
)

from errdiag import read_logs

SCRIPT = """
import logging, sys, traceback
def step(number):
    if number == {at}:
        raise KeyError("label")
    print(f"step {{number}} loss 1.5")
def train():
    for number in range(2000):
        step(number)
def run():
    for number in range(2000):
        step(number)
def tolerant():
    for number in range({at} + 20):
        try:
            step(number)
        except KeyError:
            {handler}
def main():
    try:
        {loop}()
    except KeyError:
        {handler}
        sys.exit(1)
main()
"""


def run(folder, **parts):
    (folder / "job.py").write_text(SCRIPT.format(**parts))
    with open(folder / "job.log", "w") as log:
        code = subprocess.call([sys.executable, "-E", folder / "job.py"], stdout=log, stderr=log)
    return code, read_logs(folder / "job.log")


@pytest.mark.parametrize("at", [20, 1500])
@pytest.mark.parametrize(
    ("loop", "handler"),
    [
        ("train", "logging.exception('training failed')"),
        ("train", "logging.exception('oh dear')"),
        ("train", "traceback.print_exc()"),
        ("run", "traceback.print_exc()"),
        ("train", "print('Training failed: no label', file=sys.stderr)"),
        ("tolerant", "logging.critical('oh dear', exc_info=True); sys.exit(1)"),
        ("train", "logging.error('Training failed: no label')"),
        ("tolerant", "logging.exception('fatal error'); sys.exit(1)"),
        ("tolerant", "logging.exception('bad batch')"),
        ("tolerant", "logging.exception('training failed, retrying')"),
        ("tolerant", "traceback.print_exc()"),
    ],
)
def test_the_verdict_is_the_script_s_exit_code(tmp_path, loop, handler, at):
    code, report = run(tmp_path, loop=loop, handler=handler, at=at)
    assert (report.exit_code, len(report.findings)) == (code, 1)


@pytest.mark.parametrize(
    "after",
    [
        [f"INFO {line}" for line in steps(5)],
        [f"2026-03-04 02:05:00 {line}" for line in steps(5)],
        [*steps(5), "training finished"],
        steps(5, 20_000),
    ],
    ids=["logged", "later", "finished", "more-than-a-buffer"],
)
def test_steps_that_no_buffer_held_are_a_sign_of_life(tmp_path, after):
    report = read(tmp_path, steps(), caught(intro="2026-03-04 02:00:00 ERROR run failed"), after)
    assert gist(report) == ["warning TimeoutError upload.py:3"]


@pytest.mark.parametrize(
    "error",
    [
        ["CRITICAL the dataset is gone"],
        ["ERROR no space left, giving up"],
        ["ERROR CUDA out of memory. Tried to allocate 2.00 GiB"],
        ["ERROR oh dear", *traceback("KeyError: 1", LOOP, MODEL)],
    ],
)
def test_an_error_above_the_first_step_may_have_overtaken_them_all(tmp_path, error):
    assert not read(tmp_path, error, steps(0, 20)).passed
    assert read(tmp_path, steps(), error, steps(5, 20)).passed
    assert read(tmp_path, error, steps(0, 20), ["training finished"]).passed


def test_an_exception_that_left_the_loop_over_batches_ended_it(tmp_path):
    loop = ("/job/train.py", 9, "go", "for batch in loader:")
    assert not read(tmp_path, steps(), traceback("KeyError: 1", loop), steps(5)).passed
    loop = ("/job/train.py", 9, "evaluate", "for batch in loader:")
    assert read(tmp_path, steps(), traceback("KeyError: 1", loop), steps(5)).passed


def test_a_step_s_exception_that_left_main_ended_the_run(tmp_path):
    assert not read(tmp_path, steps(), fault(), steps(5)).passed
    helper = traceback("OSError: gone", TOP, ("/job/sync.py", 4, "main", "upload()"), UPLOAD)
    assert read(tmp_path, steps(), helper, steps(5)).passed


def test_git_s_fatal_does_not_end_a_run(tmp_path):
    assert read(tmp_path, caught(intro="fatal: not a git repository"), steps()).passed


def test_a_printed_time_no_later_than_the_error_s_is_no_sign_of_life(tmp_path):
    printed = [f"2026-03-04 02:00:00 INFO {line}" for line in steps()]
    assert not read(tmp_path, caught(intro="2026-03-04 02:00:00 ERROR run failed"), printed).passed
