import json
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from errdiag import ErrorHandlingConfig, ExceptionSummary, get_loc


def parse():
    return json.loads("{")


def test_get_loc_gives_the_users_frames_innermost_first():
    try:
        parse()
    except ValueError as error:
        one, two, many = get_loc(), get_loc(2), get_loc(num_excs=50)
        outer_line = error.__traceback__.tb_lineno
    assert one.endswith(f"test_summary.py:{parse.__code__.co_firstlineno + 1}")
    assert two == many == f"{one} < {one.rpartition(':')[0]}:{outer_line}"
    assert get_loc() == "unknown"


def test_the_summary_has_counts_and_shares_by_message_type_and_location():
    summary = ExceptionSummary(ErrorHandlingConfig(report_top_n_exception_types=2))
    for error, place in [
        (ValueError("a"), "x.py:1"),
        (ValueError("a"), "x.py:1"),
        (ValueError("b\nc"), "x.py:2"),
        (KeyError(), "x.py:1"),
    ]:
        summary.add_exception(error, place)
        summary.step()
    assert summary.summary().splitlines() == [
        "4 exceptions in 4 fetches",
        "  by message:",
        "        2    50%  ValueError: a",
        "        1    25%  ValueError: b c",
        "        1    25%  (others)",
        "  by type:",
        "        3    75%  ValueError",
        "        1    25%  KeyError",
        "  by location:",
        "        3    75%  x.py:1",
        "        1    25%  x.py:2",
    ]


def test_step_flushes_and_resets_and_an_empty_summary_is_not_logged(caplog):
    summary = ExceptionSummary(ErrorHandlingConfig(flush_exception_summary_every=3))
    summary.add_exception(ValueError("100%s"), "x.py:1")
    for expected in (0, 0, 1, 1, 1, 1):
        summary.step()
        assert len(caplog.records) == expected
    summary.flush()
    [record] = caplog.records
    assert (record.name, record.levelno) == ("errdiag", logging.WARNING)
    assert "100%s" in record.getMessage()


@pytest.mark.parametrize("full", [False, True])
def test_tracebacks_are_logged_on_request(full, caplog):
    try:
        parse()
    except ValueError as error:
        ExceptionSummary(ErrorHandlingConfig(log_full_exception=full)).add_exception(error)
    assert ('return json.loads("{")' in caplog.text) is full


def test_memory_is_bounded_and_a_fault_that_starts_late_is_still_seen():
    summary = ExceptionSummary()
    tracemalloc.start()
    for number in range(10_000):
        summary.add_exception(ValueError(f"{number} {'x' * 5000}"), f"x.py:{number}")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for _ in range(100):
        summary.add_exception(ValueError("late"), "y.py:1")
    assert held < 1_000_000
    assert "100  0.99%  ValueError: late" in summary.summary()
    assert "10,100   100%  ValueError" in summary.summary()


def test_an_exception_whose_text_is_broken_or_holds_a_ci_command_stays_harmless(caplog):
    class Broken(Exception):
        def __str__(self):
            raise TypeError

    summary = ExceptionSummary(ErrorHandlingConfig(log_full_exception=True))
    summary.add_exception(Broken(), "x.py:1")
    summary.add_exception(ValueError("\n::error::x ##[error]\x1b[2J"), "x.py:1")
    summary.flush()
    assert "its __str__ raised TypeError" in caplog.text
    assert not any(mark in caplog.text for mark in ("\n::", "##[", "\x1b"))


def test_threads_lose_no_count():
    summary = ExceptionSummary()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: summary.add_exception(ValueError(n), "x.py:1"), range(5000)))
    assert summary.summary().startswith("5,000 exceptions")
