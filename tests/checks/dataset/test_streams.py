from pathlib import Path

import pytest
from scan_kit import PREAMBLE, found, scan

from errdiag import ErrorHandlingConfig


def generator(body, length=30):
    return f"""
        {PREAMBLE}
        def load_data():
            for n in range({length}):
                {body}
                yield n
    """


def test_a_generator_that_dies_is_incomplete():
    report = scan(generator("assert n != 13"))
    assert found(report) == [("exception", [13]), ("stream-ended", [])]
    assert (report.checked, report.failed, report.complete, report.total) == (14, 1, False, None)
    assert report.details["forecast"]["cut_short"]


def test_a_generator_that_dies_behind_a_map_is_seen_too():
    report = scan("dataset = map(str, (1 / (n - 4) for n in range(9)))")
    assert found(report) == [("exception", [4]), ("stream-ended", [])]


def test_an_iterator_that_survives_is_read_to_its_end_even_if_its_last_item_fails():
    report = scan("dataset = map(lambda n: 1 / (n % 10 - 9), (n for n in range(30)))")
    assert (found(report), report.complete) == ([("exception", [9, 19, 29])], True)


def test_a_failure_on_the_last_item_of_a_known_length_loses_nothing():
    report = scan("""
        class Rows:
            def __len__(self): return 5
            def __iter__(self): return (1 / (n - 4) for n in range(5))
    """)
    assert (found(report), report.complete) == ([("exception", [4])], True)


def test_the_forecast_says_where_a_wrapper_would_give_up():
    source = "dataset = map(lambda n: 1 / (not 20 <= n < 40), range(60))"
    report = scan(source, config=ErrorHandlingConfig(maximum_exceptions=5))
    assert (report.checked, report.details["forecast"]["gives_up_at"]) == (60, 24)


def test_an_iterator_that_raises_for_ever_ends_the_scan():
    report = scan("def read(): raise OSError('gone')\ndataset = iter(read, None)")
    assert not report.complete
    assert "times in a row" in report.stop_reason


def test_a_failing_iter_is_a_finding():
    report = scan("class Rows:\n    def __iter__(self): raise OSError('no server')")
    assert found(report) == [("exception", [0]), ("stream-ended", [])]


@pytest.mark.parametrize(
    ("statement", "rule"), [("os.abort()", "crash"), ("time.sleep(600)", "hang")]
)
def test_a_death_is_pinned_to_its_position_and_earlier_faults_are_kept(statement, rule):
    report = scan(generator(f"n = None if n == 3 else {statement} if n == 21 else n"), timeout=1)
    assert found(report) == [("empty-sample", [3]), (rule, [21]), ("stream-ended", [])]
    assert (report.checked, report.complete) == (22, False)


def test_a_stream_that_dies_before_the_chosen_index_is_no_pass():
    report = scan(generator("assert n != 3"), only="20")
    assert (report.passed, report.complete) == (False, False)


def test_nothing_is_read_past_the_limit():
    assert scan(generator("open('last', 'w').write(str(n))", 10**9), limit=5).passed
    assert Path("last").read_text() == "4"


@pytest.mark.parametrize(
    ("actual", "limit", "words"),
    [
        (7, None, "yields 7 samples"),
        (12, None, "yields 12"),
        (10**9, 50, "at least 50"),
        (10, 4, None),
    ],
)
def test_the_count_is_held_against_the_length(actual, limit, words):
    source = f"""
        class Rows:
            def __len__(self): return 10
            def __iter__(self): return iter(range({actual}))
    """
    report = scan(source, limit=limit)
    assert found(report) == ([("length-mismatch", [])] if words else [])
    assert all(words in finding.message for finding in report.findings)


def test_a_stream_that_torch_could_not_share_out_is_read_once():
    report = scan(generator("pass"), workers=2)
    assert (report.passed, report.checked) == (True, 30)
    assert "--workers was not used" in report.notes[0]


def test_without_error_handling_a_stream_stops_at_its_first_failure():
    source = "dataset = map(lambda n: 1 / (n % 5 - 3), range(30))"
    report = scan(source, config=ErrorHandlingConfig(enabled=False))
    assert (found(report), report.checked, report.complete) == ([("exception", [3])], 4, False)


def test_a_stream_may_take_longer_over_its_first_item():
    assert scan(generator("time.sleep(2 * (n == 0))"), timeout=1).passed


def test_a_chain_that_goes_on_without_one_of_its_generators_is_incomplete():
    parts = "((1 / (n - 3) for n in range(9)), (n for n in range(5)))"
    report = scan(f"import itertools\ndataset = itertools.chain(*{parts})", max_failures=5)
    assert found(report) == [("exception", [3]), ("stream-ended", [])]
    assert (report.checked, report.passed) == (9, False)
