"""A list gains the samples that fail, and loses only those that were seen to pass."""

from pathlib import Path

import pytest
from scan_kit import found, listed, map_source, scan

from errdiag.errors import ConfigError

BAD = map_source("assert index not in (3, 17)")
REPAIRED = map_source("pass")
WRAP = "import errdiag\ndataset = errdiag.error_handling_dataset(dataset, skip='bad')\n"


@pytest.mark.parametrize(
    ("options", "left"),
    [({"limit": 10}, [17]), ({"shard": "2/2"}, [3]), ({"only": "0-2"}, [3, 17]), ({}, [])],
)
def test_what_was_not_examined_stays(options, left):
    scan(BAD, bad_indices="bad")
    assert Path("bad").read_text().startswith("# errdiag: bad samples of a dataset of length 20\n")
    scan(REPAIRED, bad_indices="bad", **options)
    assert listed() == left


def test_a_scan_that_stops_early_keeps_the_rest():
    scan(BAD, bad_indices="bad")
    body = "if index == 8: raise errdiag.errors.BreakRequest('enough')"
    scan(map_source(body, top="import errdiag.errors"), bad_indices="bad", workers=1)
    assert listed() == [17]


def test_what_the_datasets_own_skip_withholds_stays_and_its_stand_in_is_not_blamed():
    scan(BAD, bad_indices="bad")
    report = scan(map_source("return float('nan')") + WRAP, bad_indices="bad")
    assert found(report) == [("non-finite", sorted({*range(20)} - {3, 17}))]
    assert "2 samples that the dataset's own skip= passes over." in report.not_checked
    assert listed() == list(range(20))


def test_a_loader_over_a_wrapper_keeps_what_is_withheld():
    scan(BAD, bad_indices="bad")
    loader = "import torch\ndataset = torch.utils.data.DataLoader(dataset, 4, num_workers={})"
    for workers in (0, 1):
        assert scan(BAD + WRAP + loader.format(workers), bad_indices="bad").passed
        assert listed() == [3, 17]


def test_a_wrapped_stream_is_listed_by_the_positions_inside_the_wrapper():
    stream = "dataset = (float('nan') if n in {} else 0.0 for n in range(20))\n"
    scan(stream.format((3, 4, 17)), bad_indices="bad")
    scan(stream.format((3, 4, 5, 17, 19)) + WRAP, bad_indices="bad")
    assert listed() == [3, 4, 5, 17, 19]


def test_a_list_of_another_length_is_replaced_only_by_a_whole_scan():
    scan(BAD, bad_indices="bad")
    longer = map_source("assert index != 4", 30)
    with pytest.raises(ConfigError, match="a partial scan of one of 30"):
        scan(longer, bad_indices="bad", limit=10)
    with pytest.raises(ConfigError, match="made for a dataset of length 20"):
        scan(longer, only="@bad")
    assert listed() == [3, 17]
    scan(longer, bad_indices="bad")
    assert listed() == [4]


def test_numbers_of_steps_are_never_listed():
    source = """
        dataset = iter([1.0, 1.0, float("nan"), 1.0])
        def train_step(batch): assert batch == 1
    """
    report = scan(source, bad_indices="bad")
    assert (report.unit, report.passed, listed()) == ("step", False, [])


def test_an_error_that_does_not_repeat_fails_the_scan_and_lists_no_sample():
    body = "if index == 3 and not SEEN: SEEN.append(1); raise {}"
    report = scan(map_source(body.format("ValueError"), top="SEEN = []"), bad_indices="bad")
    assert (found(report), listed()) == ([("exception", [3])], [])
    report = scan(map_source(body.format("ValueError from TimeoutError()"), top="SEEN = []"))
    assert (report.passed, found(report, "warning")) == (True, [("flaky", [3])])
