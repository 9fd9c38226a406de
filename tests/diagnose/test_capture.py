import builtins
import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

from errdiag._core.failure import MESSAGE_LIMIT, Failure
from errdiag._diagnose.capture import failure_from_exception, format_traceback


def caught(function, *arguments):
    with pytest.raises(BaseException) as information:
        function(*arguments)
    return information.value


def throw(error):
    raise error


def parse(text):
    return json.loads(text)


def load(*, chained):
    try:
        parse("{")
    except ValueError as error:
        raise RuntimeError("cannot load") from error if chained else None


def test_the_users_innermost_line_comes_first_with_its_source():
    failure = failure_from_exception(caught(parse, "{"), depth=2)
    assert (failure.exception_type, failure.base_types[0]) == ("JSONDecodeError", "ValueError")
    assert [at.function for at in failure.locations] == ["parse", "caught"]
    assert failure.locations[0].source == "return json.loads(text)"
    assert Failure.from_dict(json.loads(json.dumps(failure.to_dict()))) == failure


def test_library_frames_stand_in_when_the_user_has_none():
    error = caught(json.loads, "{")
    error.__traceback__ = error.__traceback__.tb_next
    assert failure_from_exception(error, 1).locations[0].file.endswith("json/decoder.py")


def test_the_cause_is_kept_unless_it_was_suppressed():
    cause = failure_from_exception(caught(lambda: load(chained=True)), 1).cause
    assert (cause.exception_type, cause.location.function) == ("JSONDecodeError", "parse")
    assert failure_from_exception(caught(lambda: load(chained=False)), 1).cause is None


def test_a_chain_that_loops_ends():
    first, second = ValueError("first"), KeyError("second")
    first.__cause__, second.__cause__ = second, first
    assert failure_from_exception(first, 1).cause.exception_type == "KeyError"
    assert "ValueError: first" in format_traceback(first)


def test_an_exception_from_a_child_process_points_into_the_child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        error = caught(pool.submit(parse, "{").result)
    failure = failure_from_exception(error, 1)
    assert (failure.exception_type, failure.cause) == ("JSONDecodeError", None)
    assert failure.locations[0].function == "parse"


@pytest.mark.skipif(not hasattr(builtins, "ExceptionGroup"), reason="new in Python 3.11")
def test_a_group_resolves_to_the_error_inside():
    group = builtins.ExceptionGroup("tasks", [caught(parse, "{")])
    assert failure_from_exception(group, 1).exception_type == "JSONDecodeError"


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (Unprintable(), "<its __str__ raised TypeError>"),
        (OSError("bad name \udcff"), r"bad name \udcff"),
        (ValueError("x" * 10**6), "[...]"),
        (SystemExit(3), "3"),
    ],
    ids=["unprintable", "surrogate", "huge", "exit"],
)
def test_any_exception_becomes_small_plain_data(error, message):
    failure = pickle.loads(pickle.dumps(failure_from_exception(caught(throw, error), 3)))
    assert message in failure.message
    assert len(failure.message.encode()) < MESSAGE_LIMIT + 100
    assert len(format_traceback(error).encode()) < 2 * MESSAGE_LIMIT
