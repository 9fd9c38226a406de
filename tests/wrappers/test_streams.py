from bdb import BdbQuit

import pytest
from wrappers.fragile import Generated, Stream

from errdiag import ErrorHandlingConfig, error_handling_dataset
from errdiag._config.error_handling import SCANNING_VARIABLE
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


def test_a_generator_that_died_is_logged_once_as_an_epoch_cut_short(caplog):
    iterator = iter(error_handling_dataset(Generated(10, {3})))
    assert list(iterator) == [0, 1, 2]
    assert list(iterator) == []
    assert caplog.text.count("epoch cut short after 4 items") == 1
    assert "ValueError: bad sample 3" in caplog.text


def test_a_generator_behind_another_iterator_is_suspected(caplog):
    assert list(error_handling_dataset(map(abs, Generated(10, {3})))) == [0, 1, 2]
    assert "the epoch was cut short" in caplog.text


def test_a_bad_last_item_of_a_known_length_cuts_nothing_short(caplog):
    class Sized(Generated):
        def __len__(self):
            return 4

    wrapped = error_handling_dataset(Sized(4, {3}))
    assert (list(wrapped), len(wrapped)) == ([0, 1, 2], 4)
    assert "cut short" not in caplog.text


def test_a_stream_with_no_length_is_still_true():
    wrapped = error_handling_dataset(Stream())
    assert wrapped
    with pytest.raises(TypeError):
        len(wrapped)


def test_it_gives_up_only_on_failures_in_a_row(sleeps):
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
