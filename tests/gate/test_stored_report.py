import dataclasses
import json
from importlib import resources

import jsonschema
import pytest
from command import valid
from hypothesis import given
from hypothesis import strategies as st
from made_reports import AWKWARD, finding, interrupted, refused, report, saying

from errdiag._core.report import Finding, Report
from errdiag._core.stored_report import read_report
from errdiag._render import FORMATS, render
from errdiag.errors import ConfigError

SCHEMA = json.loads((resources.files("errdiag") / "report.schema.json").read_text())
WHOLE = render(report(finding()), "json")


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "old.json").write_bytes(text.encode(encoding))
        return read_report(tmp_path / "old.json", "baseline")

    return read


def changed(**fields):
    return json.dumps(json.loads(WHOLE) | fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("original", [saying("caf\xe9"), refused(), interrupted(finding())])
def test_a_report_reads_back_as_it_was(original, encoding, read):
    text = render(original, "json")
    assert read("\r\n" + text.replace("\n", "\r\n"), encoding) == original
    assert Report.from_dict(valid(json.loads(text))) == original


def test_any_text_survives_the_way_back_from_a_dict():
    assert Report.from_dict(saying(AWKWARD).to_dict()) == saying(AWKWARD)


def test_numbers_that_another_tool_has_respelled_are_read(read):
    assert read(changed(schema_version=1.0, checked="1000", failed=2.0)) == read(WHOLE)


def test_what_a_later_release_adds_is_accepted(read):
    added = finding(rule="new-rule", category="new").to_dict() | {"new": 1}
    added["locations"][0]["column"] = 4
    text = changed(findings=[added], new=True)
    valid(json.loads(text))
    assert read(text).findings[0].rule == "new-rule"
    assert all("new-rule" in render(read(text), name) for name in FORMATS)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" \n", "it is empty"),
        (WHOLE[:200], "cut short"),
        (WHOLE[:-3], "cut short"),
        (WHOLE + WHOLE, "Extra data"),
        (f"errdiag: scanning\n{WHOLE}", "it starts with 'errdiag: scanning'"),
        ("[]", "it starts with '[]'"),
        ("{}", "no schema_version"),
        (render(report(), "junit"), "it starts with '<?xml"),
        (render(report(), "sarif"), "it is SARIF"),
        ('{"schema_version": 1}', "it has no 'command'"),
        ('{"a":' * 100_000, "nested too deeply"),
        (changed(schema_version=2), "has schema version 2"),
        (changed(schema_version=None), "schema_version cannot be null"),
        (changed(checked="many"), 'checked cannot be "many"'),
        (changed(findings=[{"rule": "crash"}]), "findings.0.category"),
        (changed(findings=[finding(indices=[-1]).to_dict()]), "findings.0.indices.0 cannot be -1"),
        (changed(findings=[finding(severity="fatal").to_dict()]), "findings.0.severity"),
    ],
    ids=lambda value: value[:30],
)
def test_anything_else_is_refused_with_the_cause(text, words, read):
    with pytest.raises(ConfigError, match=r"the baseline .*old\.json") as caught:
        read(text)
    assert words in caught.value.message


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@given(st.sampled_from([*SCHEMA["properties"], *SCHEMA["$defs"]["finding"]["properties"]]), JSON)
def test_a_report_with_any_one_value_changed_is_usable_or_refused(read, key, value):
    data = json.loads(WHOLE)
    (data if key in SCHEMA["properties"] else data["findings"][0])[key] = value
    try:
        result = read(json.dumps(data))
    except ConfigError as error:
        assert error.hint
    else:
        assert all(render(result, name) for name in FORMATS)


def test_the_schema_is_valid_and_describes_every_field():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    for record, described in ((Report, SCHEMA), (Finding, SCHEMA["$defs"]["finding"])):
        assert {field.name for field in dataclasses.fields(record)} <= set(described["properties"])


@pytest.mark.parametrize(
    "fields",
    [
        {"complete": False},
        {"passed": True, "signal": 2},
        {"command": "logs"},
        {"checked": -1},
        {"findings": [{}]},
    ],
)
def test_the_schema_refuses_a_report_that_contradicts_the_contract(fields):
    with pytest.raises(jsonschema.ValidationError):
        valid(json.loads(changed(**fields)))
