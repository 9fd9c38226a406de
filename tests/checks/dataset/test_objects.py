"""Samples that are objects or tables: what is looked into, and what is said not to be."""

import pytest
from scan_kit import found, map_source, only_finding, scan

TOP = """
import dataclasses, threading
import numpy as np
class Graph:
    def __init__(self, **attributes): vars(self).update(attributes)
class Slotted:
    __slots__ = ("x", "unset")
    def __init__(self, x): self.x = x
    @property
    def costly(self): raise SystemExit("a property was run")
@dataclasses.dataclass
class Declared:
    a: int = 1
def extended(value):
    record = Declared()
    record.later = value
    return record
"""
VALUE = "value = float('nan') if index == 3 else 1.0\n"


def non_finite_fields(report):
    assert {(f.rule, *f.indices) for f in report.findings} == {("non-finite", 3)}
    return {finding.field for finding in report.findings}


def unopened(report):
    return [line for line in report.not_checked if line.startswith("The values in")]


def test_the_attributes_of_objects_are_looked_into():
    body = """return Graph(
        x=np.array([value]), _hidden=value, edge=Graph(weights=[0.5, value]),
        slotted=Slotted(value), record=extended(value), labels={value},
    )"""
    report = scan(map_source(VALUE + body, top=TOP))
    expected = {"x", "_hidden", "edge.weights[]", "slotted.x", "record.later", "labels[]"}
    assert (non_finite_fields(report), unopened(report)) == (expected, [])


def test_the_columns_of_tables_are_looked_into_and_a_null_is_no_nan():
    body = """
columns = {"x": [value, None], "lists": [[value], None], "rows": [{"y": value}, None]}
columns |= {"ids": [1, None], "text": ["a", None]}
return {
    "batch": pa.record_batch(columns), "table": pa.table({"x": [value]}),
    "frame": pd.DataFrame({"x": [value], "text": ["a"]}), "series": pd.Series([value]),
    "slice": pa.array([[float("nan")], [1.0]])[1:],
}"""
    report = scan(map_source(VALUE + body, 6, "import pandas as pd, pyarrow as pa"))
    expected = {"batch.x", "batch.lists", "batch.rows", "table.x", "frame.x", "series"}
    assert (non_finite_fields(report), unopened(report)) == (expected, [])


@pytest.mark.parametrize(
    "link",
    [
        "dataset=self",
        "source=TABLE",
        "neighbours=[NODES[index - 1], NODES[(index + 1) % 20]]",
        "episode=NODES",
    ],
)
def test_a_sample_is_not_blamed_for_the_others_that_it_refers_to(link):
    top = f"""{TOP}
TABLE = np.ones((20, 2)); TABLE[3] = np.nan
NODES = [Graph(x=row.copy()) for row in TABLE]
"""
    body = f"self.table = TABLE\nvars(NODES[index]).update({link})\nreturn NODES[index]"
    assert non_finite_fields(scan(map_source(body, top=top))) == {"x"}


def test_an_attribute_that_only_some_objects_have_is_no_drift_but_its_dtype_is():
    body = """
        extra = {"cache": 1} if index == 2 else {}
        return Graph(x=np.zeros(2, "f8" if index == 5 else "f4"), **extra)
    """
    finding = only_finding(scan(map_source(body, top=TOP)))
    assert (finding.rule, finding.field, finding.indices) == ("schema-drift", "x", [5])


def test_a_value_that_cannot_be_looked_into_is_named():
    body = "return {'lock': threading.Lock(), 'rows': iter([1.0]), 'path': pathlib.Path('a')}"
    report = scan(map_source(body, top="import pathlib, threading"), exempt={"non-finite": "lock"})
    assert found(report) == []
    assert unopened(report) == ["The values in rows (list_iterator), which cannot be looked into."]
