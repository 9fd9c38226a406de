import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_reports import finding, interrupted, refused, report, warning

from errdiag._gate import Gate
from errdiag._settings import GateConfig
from errdiag.errors import ConfigError


def gated(result, **settings):
    return Gate(GateConfig(**settings), result.command).apply(result)


@pytest.fixture
def saved(tmp_path):
    def save(result):
        (tmp_path / "old.json").write_text(json.dumps(result.to_dict()))
        return str(tmp_path / "old.json")

    return save


def test_errors_fail_and_warnings_fail_on_request():
    assert gated(report(finding())).exit_code == 1
    assert gated(report(warning())).passed
    assert gated(report(warning()), fail_on="WARNING").exit_code == 1
    assert gated(report(), fail_on="warning").passed


@pytest.mark.parametrize(
    ("limit", "passed"),
    [(2, False), (3, True), ("3", True), ("0", False), ("0.3%", True), ("0.29 %", False)],
)
def test_max_failures_counts_distinct_items(limit, passed):
    result = gated(report(finding("a", [3, 17]), finding("b", [17, 20])), max_failures=limit)
    assert result.passed is passed
    assert [bool(f.tolerated) for f in result.findings] == [passed, passed]
    assert "3 samples (0.3%)" in (result.findings[0].tolerated or result.notes[0])


def test_a_share_is_exact_and_of_what_was_checked():
    bad = finding(indices=range(29))
    assert gated(report(bad, checked=10_000), max_failures="0.29%").passed
    assert not gated(report(bad, checked=100, total=10_000), max_failures="0.29%").passed


def test_max_failures_counts_past_the_listed_indices():
    many = [finding(n, range(10_000), count=15_000, indices_truncated=True) for n in "ab"]
    result = report(*many, checked=10**6, failed=18_000)
    assert not gated(result, max_failures=17_999).passed
    assert gated(result, max_failures=18_000).passed


def test_max_failures_counts_warnings_only_when_they_fail_the_gate():
    result = report(finding(), warning())
    assert gated(result, max_failures=2).passed
    assert not gated(result, max_failures=2, fail_on="warning").passed
    assert gated(result, max_failures=3, fail_on="warning").passed


def test_what_is_ignored_uses_up_no_allowance():
    result = report(finding("a", range(500), rule="empty-sample"), finding("b", [600]))
    assert gated(result, max_failures=1, ignore=["empty-sample"]).passed


@pytest.mark.parametrize(
    "whole",
    [
        finding(rule="duplicate-samples", indices=[]),
        finding(rule="length-mismatch", indices=[999]),
        finding(indices=[3], count=2),
    ],
)
def test_max_failures_never_covers_a_fault_of_the_whole(whole):
    result = gated(report(whole, finding("b")), max_failures="100%")
    assert result.blocking == [whole]
    assert f"does not cover {whole.rule}" in result.notes[0]


def test_max_failures_counts_the_files_of_a_checkpoint():
    faults = [finding(n, [], count=1, path=f"ckpt/{n[0]}.bin") for n in ("a1", "a2", "b1")]
    many = finding("c", [], count=7, path="ckpt/c.bin")
    for findings, files in [(faults, 2), ([*faults, many], 9)]:
        result = report(*findings, command="check-ckpt", unit="file", checked=100, failed=files)
        assert not gated(result, max_failures=files - 1).passed
        assert gated(result, max_failures=files).passed
        assert gated(result, max_failures=f"{files}%").passed


def test_max_failures_counts_the_failures_of_a_log_and_takes_no_share_of_its_lines():
    result = report(finding(indices=[], count=3), command="logs", unit="line", checked=3, failed=1)
    assert not gated(result, max_failures=2).passed
    assert result.notes == ["Over --max-failures 2: 3 failures."]
    assert gated(result, max_failures=3).passed
    with pytest.raises(ConfigError, match="cannot be '1%' for logs"):
        gated(result, max_failures="1%")


def test_a_count_does_not_pass_a_scan_in_which_nothing_worked():
    result = gated(report(finding(indices=range(5)), checked=5), max_failures=10)
    assert not result.passed
    assert "every sample checked has failed" in result.notes[0]


def test_ignore_takes_rules_and_fingerprints_and_keeps_the_findings():
    crash, other = finding("a", rule="crash"), finding("b")
    assert gated(report(crash, other), ignore=["crash"]).blocking == [other]
    result = gated(report(crash, other), ignore=[f"Crash, [{other.fingerprint.upper()}]"])
    assert (result.passed, len(result.findings), result.failed) == (True, 2, 2)
    assert not gated(result).passed


@pytest.mark.parametrize(
    "stopped",
    [
        report(finding(), complete=False, stop_reason="every sample crashed"),
        report(finding(), finding("b", [17], rule="stream-ended"), complete=False),
        report(finding(), finding("b", [17], rule="break-request"), complete=False),
        interrupted(finding()),
    ],
)
def test_no_tolerance_passes_a_scan_that_was_cut_short(stopped, saved):
    everything = [f.rule for f in stopped.findings]
    result = gated(stopped, max_failures="100%", ignore=everything, baseline=saved(stopped))
    assert result.blocking == result.findings
    assert result.notes == ["No tolerance applies, as the check was cut short."]


def test_a_clean_stop_is_no_fault():
    result = report(finding(), warning(rule="break-request"), complete=False)
    assert gated(result, max_failures=2).passed


@pytest.mark.parametrize(
    ("now", "passed"),
    [
        (report(finding("a", [3, 17])), True),
        (report(finding("a", [3, 17], message="another")), True),
        (report(finding("a", [4, 18])), False),
        (report(finding("a", [4, 18]), total=1001, checked=1001), True),
        (report(finding("a", [4, 1000]), total=1001, checked=1001), False),
        (report(finding("a", [4, 18]), checked=990), True),
        (report(finding("a", [3, 17]), checked=20), True),
        (report(finding("a", [3])), True),
        (report(), True),
        (report(finding("a", [3, 17, 20])), False),
        (report(finding("a", [3, 17, 2000]), checked=5000), False),
        (report(finding("a", [0, 1]), checked=2), False),
        (report(finding("a"), finding("new", [3])), False),
        (report(finding("w", [5])), False),
        (report(finding("a"), unit="batch"), False),
    ],
)
def test_a_baseline_fails_only_on_what_is_new_or_worse(now, passed, saved):
    result = gated(now, baseline=saved(report(finding("a", [3, 17]), warning("w", [5]))))
    assert result.passed is passed
    assert bool(result.notes) is not passed


def test_a_known_fault_with_no_indices_must_be_the_same_in_extent(saved):
    def short(by, target="ckpt/step_1"):
        fault = finding(indices=[], message=f"{target}/a.bin is short by {by} bytes")
        return report(fault, command="check-ckpt", targets=[target])

    baseline = saved(short(10))
    assert gated(short(10, "/mnt/step_2"), baseline=baseline).passed
    assert not gated(short(10_000), baseline=baseline).passed


def test_a_baseline_serves_a_merge_but_no_other_command_and_must_be_a_result(saved):
    assert Gate(GateConfig(baseline=saved(report(finding()))), "merge").apply(report()).passed
    with pytest.raises(ConfigError, match="a report of `scan`, not of `logs`"):
        Gate(GateConfig(baseline=saved(report())), "logs")
    with pytest.raises(ConfigError, match="failed attempt: the target does not load"):
        Gate(GateConfig(baseline=saved(refused())), "scan")


@pytest.mark.parametrize(
    "limit", ["", "-1", "1.5", "101%", "nan", "inf%", "1,000", "1.000", "%", "1e999", True, 0.5]
)
def test_a_limit_that_is_no_count_or_share_is_refused(limit):
    with pytest.raises(ConfigError, match="max_failures cannot be"):
        GateConfig(max_failures=limit)


@given(st.lists(st.sets(st.integers(0, 30), min_size=1), max_size=4), st.integers(0, 30))
def test_a_report_passes_exactly_when_its_failed_items_fit(groups, limit):
    result = report(*(finding(str(n), sorted(indices)) for n, indices in enumerate(groups)))
    assert gated(result, max_failures=limit).passed is (len(set().union(*groups)) <= limit)


@pytest.mark.parametrize(
    ("entry", "commands"),
    [
        ("non-finite", ["scan", "merge"]),
        ("check-ckpt:non-finite", ["check-ckpt"]),
        ("LOGS:non_finite", ["logs"]),
        ("scan:non-finite", ["scan", "merge"]),
        (finding().fingerprint, ["scan", "merge", "check-ckpt", "logs"]),
    ],
)
def test_a_config_ignores_a_shared_rule_for_scans_unless_it_names_the_command(entry, commands):
    def passes(command, config, flags=()):
        config = config.for_command(command, ignore=flags)
        result = report(finding(rule="non-finite"), command=command)
        return Gate(config, command).apply(result).passed

    every = ["scan", "merge", "check-ckpt", "logs"]
    assert [name for name in every if passes(name, GateConfig(ignore=[entry]))] == commands
    assert all(passes(name, GateConfig(), ["non-finite"]) for name in every)


def test_a_misspelt_command_before_a_rule_is_refused():
    with pytest.raises(ConfigError, match="'log' is no command"):
        GateConfig(ignore=["log:exception"])
