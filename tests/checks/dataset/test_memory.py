"""Memory that grows with every sample is reported, and a cache that fills is not."""

import sys

import pytest
from scan_kit import map_source, only_finding, scan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
KEEP = "KEPT.append(b'x' * 500_000)"
STREAM = f"""
import time
KEPT = []
def items():
    for index in range(400):
        {KEEP}
        time.sleep(0.005)
        yield index
dataset = items()
"""


def keeping(condition):
    return map_source(f"if {condition}: {KEEP}\ntime.sleep(0.005)", 400, "KEPT = []")


@pytest.mark.parametrize("source", [keeping("True"), STREAM], ids=["map", "stream"])
def test_a_leak_is_reported_with_its_rate(source):
    finding = only_finding(scan(source, workers=1))
    assert (finding.rule, finding.severity) == ("memory-growth", "warning")
    assert 400 < float(finding.message.split(" grows by ")[1].split()[0]) < 600


def test_a_bounded_cache_is_not():
    assert scan(keeping("index < 250"), workers=1).findings == []
