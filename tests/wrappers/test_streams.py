from bdb import BdbQuit
from itertools import chain, count, islice

import pytest
from wrappers.fragile import Generated, Numbers, Sized, Stream

from errdiag import ErrorHandlingConfig, error_handling_dataset
from errdiag._settings.error_handling import SCANNING_VARIABLE
from errdiag.errors import BreakRequest


def test_bad_items_are_left_out_and_logged_at_the_end_of_each_epoch(caplog):
    wrapped = error_handling_dataset(Stream(6, {0, 3}))
    assert list(wrapped) == list(wrapped) == [1, 2, 4, 5]
    assert len(caplog.records) == 2
    assert "2 exceptions in 4 fetches\n  indices: 0, 3" in caplog.text
    assert "cut short" not in caplog.text


def test_a_healthy_stream_logs_nothing(caplog):
    assert list(error_handling_dataset(Generated(3))) == [0, 1, 2]
    assert not caplog.records


class Reader:
    """A library's iterator around another."""

    def __init__(self, inner):
        self.parts = {"source": iter(inner)}

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.parts["source"])


class Quitter(Reader):
    """It has no generator, and is finished by an error all the same."""

    def __next__(self):
        try:
            return super().__next__()
        except ValueError:
            self.parts["source"] = iter(())
            raise


DYING = {
    "a generator": lambda: Generated(10, {3}),
    "behind a map": lambda: map(abs, Generated(10, {3})),
    "in a chain": lambda: chain(Generated(5, {3}), range(5)),
    "in an iterator around a chain": lambda: Reader(chain(Generated(5, {3}), range(5))),
    "an islice": lambda: islice(Stream(10, {3}), 10),
    "a map of an islice": lambda: map(abs, islice(Stream(10, {3}), 10)),
    "an iterator that quits": lambda: Quitter(Stream(10, {3})),
    "a map of one that quits": lambda: map(abs, Quitter(Stream(10, {3}))),
}


@pytest.mark.parametrize("length", [None, 10])
@pytest.mark.parametrize("kind", DYING)
def test_a_stream_that_has_died_raises_and_never_ends_well(kind, length):
    stream = DYING[kind]()
    iterator = iter(error_handling_dataset(Sized(stream, length) if length else stream))
    with pytest.raises(RuntimeError, match=r"(?s)died at item 3.*bad sample 3") as caught:
        list(iterator)
    assert str(caught.value.__cause__) == "bad sample 3"
    with pytest.raises(RuntimeError, match="died at item 3"):
        list(iterator)


def test_having_survived_a_decoders_error_does_not_excuse_a_readers():
    stream = map(Numbers(10, {1}).__getitem__, Quitter(Stream(10, {3})))
    with pytest.raises(RuntimeError, match="died at item 3"):
        list(error_handling_dataset(stream))


def test_an_endless_stream_raises_as_soon_as_it_loses_a_generator():
    iterator = iter(error_handling_dataset(chain(Generated(5, {1}), count())))
    assert next(iterator) == 0
    with pytest.raises(RuntimeError, match="died at item 1"):
        next(iterator)


@pytest.mark.parametrize(
    ("stream", "served"),
    [
        (Stream(4, {3}), [0, 1, 2]),
        (map(Numbers(4, {3}).__getitem__, islice(count(), 4)), [0, 1, 2]),
        (Reader(Stream(5, {1, 4})), [0, 2, 3]),
        (Sized(Quitter(Stream(4, {3})), 4), [0, 1, 2]),
        (Sized(chain(Generated(2, {1}), [7]), 3), [0, 7]),
        (map(lambda row: sum(1 // n for n in row), iter([[1], [0], [1]])), [1, 1]),  # noqa: C417
        (map(lambda row: sum(1 // n for n in row), (row for row in [[1], [0]])), [1]),  # noqa: C417
    ],
)
def test_an_error_that_costs_only_its_item_is_no_death(stream, served):
    assert list(error_handling_dataset(stream)) == served


def test_an_endless_stream_that_drops_most_of_its_items_is_given_up(sleeps):
    with pytest.raises(RuntimeError, match="114 of 127 items failed") as caught:
        list(error_handling_dataset(map(lambda n: 1 // (n % 10 == 0), count())))  # noqa: C417
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_short_stream_that_drops_most_of_its_items_raises_at_its_end():
    with pytest.raises(RuntimeError, match="3 of 5 items failed"):
        list(error_handling_dataset(Stream(5, {0, 1, 3})))


def test_bad_patches_at_the_start_of_a_healthy_stream_are_survived(sleeps):
    bad = set(range(40)) - {9, 19, 29, 39}
    assert len(list(error_handling_dataset(Stream(1000, bad)))) == 964


def test_a_bad_last_item_of_a_known_length_cuts_nothing_short(caplog):
    wrapped = error_handling_dataset(Sized(Generated(4, {3}), 4))
    assert (list(wrapped), len(wrapped)) == ([0, 1, 2], 4)
    assert "cut short" not in caplog.text


def test_a_stream_with_no_length_is_still_true():
    wrapped = error_handling_dataset(Stream())
    assert wrapped
    with pytest.raises(TypeError):
        len(wrapped)


def test_it_gives_up_on_failures_in_a_row(sleeps):
    config = ErrorHandlingConfig(maximum_exceptions=3, backoff_after=1, sleep_backoff_power=3)
    iterator = iter(error_handling_dataset(Stream(20, {0, 1, 3, 4, 6, 7, 8}), config))
    assert (next(iterator), next(iterator)) == (2, 5)
    with pytest.raises(RuntimeError, match="3 failed attempts") as caught:
        next(iterator)
    assert str(caught.value.__cause__) == "bad sample 8"
    assert sleeps == pytest.approx([0.1, 0.3] * 3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, BdbQuit, BreakRequest])
def test_a_request_to_stop_passes_through(error):
    with pytest.raises(error):
        list(error_handling_dataset(Stream(10, {3}, error)))


def test_a_scan_sees_the_failure_and_can_go_on(monkeypatch):
    monkeypatch.setenv(SCANNING_VARIABLE, "1")
    iterator = iter(error_handling_dataset(Stream(3, {0})))
    with pytest.raises(ValueError, match="bad sample 0"):
        next(iterator)
    assert list(iterator) == [1, 2]


def test_skip_drops_positions_and_their_failures_use_up_no_attempts():
    wrapped = error_handling_dataset(Stream(20, {1, *range(5, 18)}), skip=[3, *range(5, 18)])
    assert list(wrapped) == [0, 2, 4, 18, 19]


def test_an_iterators_own_methods_are_reached():
    iterator = iter(error_handling_dataset(Generated()))
    iterator.close()
    assert list(iterator) == []
