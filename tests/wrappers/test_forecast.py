"""The scan's forecast, held against what the real wrapper then does."""

import logging
import random

import pytest
from wrappers.fragile import Numbers

import errdiag
from errdiag import ErrorHandlingConfig, error_handling_dataset
from errdiag._checks.dataset.results.forecast import _give_up_probability

COUNTING = """
import itertools

def numbers(length):
    global last
    for last in range(length):
        yield last
"""


def gives_up(dataset, config, indices=None):
    wrapped = error_handling_dataset(dataset, config)
    try:
        list(wrapped) if indices is None else [wrapped[index] for index in indices]
    except RuntimeError:
        return True
    return False


@pytest.fixture(autouse=True)
def quiet(caplog, sleeps):
    caplog.set_level(logging.ERROR, "errdiag")


def test_a_lost_shard_is_survived_as_the_forecast_says():
    shard = range(8000, 10_000)
    assert _give_up_probability(0.05, 10, 40_000) < 1e-6
    assert not gives_up(Numbers(40_000, shard), ErrorHandlingConfig(), shard)


@pytest.mark.parametrize(("attempts", "size"), [(1, 1), (2, 20), (4, 100), (6, 130)])
def test_it_gives_up_on_a_lost_shard_as_often_as_forecast(attempts, size):
    config, generator = ErrorHandlingConfig(maximum_exceptions=attempts), random.Random(0)
    happened = expected = 0
    for _ in range(60):
        length = generator.randrange(300, 600)
        shard = range(start := generator.randrange(length - size), start + size)
        happened += gives_up(Numbers(length, shard), config, shard)
        expected += _give_up_probability(size / length, attempts, length)
    assert happened == pytest.approx(expected, abs=10)


@pytest.mark.parametrize(
    ("stream", "survives"),
    [
        ("map(lambda n: 1 // (n % 10 == 0), numbers(400))", False),
        ("map(lambda n: 1 // (n % 3 == 0), numbers(30))", False),
        ("map(lambda n: 1 // (not 20 <= n < 40), numbers(90))", False),
        ("map(lambda n: 1 // (n > 8), numbers(90))", True),
        ("map(lambda n: 1 // (n % 2 == 0), numbers(300))", True),
        ("(1 // (n != 5) for n in range(30))", False),
        ("itertools.chain((1 // (n != 5) for n in range(9)), range(30))", False),
    ],
)
def test_the_forecast_for_a_stream_is_what_the_wrapper_does(stream, survives, tmp_path):
    source = f"{COUNTING}\ndataset = {stream}\n"
    (tmp_path / "stream.py").write_text(source)
    forecast = errdiag.scan(str(tmp_path / "stream.py")).details["forecast"]
    exec(source, names := {})
    assert (forecast["gives_up_at"] is None and not forecast["cut_short"]) == survives
    assert gives_up(names["dataset"], ErrorHandlingConfig()) != survives
    if forecast["gives_up_at"] is not None:
        assert names["last"] == forecast["gives_up_at"]
