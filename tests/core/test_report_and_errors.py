import pickle

import pytest
from command import valid
from made_reports import finding, interrupted, refused, report, warning

import errdiag
from errdiag import errors
from errdiag._core.rules import RULES, RULES_BY_TOPIC


@pytest.mark.parametrize(
    ("result", "code"),
    [
        (report(), 0),
        (report(warning()), 0),
        (report(finding(tolerated="known")), 0),
        (report(finding()), 1),
        (report(warning(), fail_on="warning"), 1),
        (refused(), 2),
        (interrupted(), 143),
        (interrupted(finding()), 143),
    ],
)
def test_passed_is_true_exactly_when_the_exit_code_is_0(result, code):
    assert result.exit_code == code
    assert valid(result.to_dict())["passed"] is (code == 0)
    if code:
        with pytest.raises(errors.ErrdiagError):
            result.raise_for_errors()
    else:
        result.raise_for_errors()


@pytest.mark.parametrize(
    ("command", "category", "expected"),
    [
        ("scan", "data", errors.RunError),
        ("scan", "io", errors.RunError),
        ("scan", "break_request", errors.RunError),
        ("scan", "timer", errors.TimerError),
        ("scan", "compute", errors.ComputeError),
        ("logs", "process", errors.ProcessError),
        ("check-ckpt", "io", errors.CheckpointIOError),
        ("check-ckpt", "tensor", errors.TensorError),
        ("check-ckpt", "async_failed", errors.AsyncFailedError),
        ("check-ckpt", "missing_shard", errors.MissingShardError),
        ("check-ckpt", "unheard_of", errors.DistCheckpointError),
    ],
)
def test_raise_for_errors_raises_the_class_of_the_worst_finding(command, category, expected):
    result = report(warning(), finding(category=category, path="a.bin"), command=command)
    with pytest.raises(errors.ErrdiagError) as caught:
        result.raise_for_errors()
    assert type(caught.value) is expected
    assert "a.jpg at data/dataset.py:12" in caught.value.message
    assert "w.jpg" not in caught.value.message
    assert caught.value.hint == "Restore the file."
    assert getattr(caught.value, "path", "a.bin") == "a.bin"


@pytest.mark.parametrize("name", errors.__all__)
def test_every_error_crosses_a_process_boundary_whole(name):
    error = pickle.loads(pickle.dumps(getattr(errors, name)("message", hint="hint")))
    assert (str(error), error.message, error.hint) == ("message", "message", "hint")


def test_a_missing_shard_has_a_path_and_an_os_error_converts(tmp_path):
    error = pickle.loads(pickle.dumps(errors.MissingShardError(path=tmp_path)))
    assert error.path == str(tmp_path)
    assert str(tmp_path) in error.message
    cause = PermissionError(13, "Permission denied")
    converted = errors.DistCheckpointError.from_os_error(cause)
    assert (converted.category, converted.__cause__) == ("io", cause)


def test_every_rule_has_an_id_of_its_own_a_summary_and_a_hint():
    assert len(RULES) == sum(map(len, RULES_BY_TOPIC.values()))
    for rule in RULES.values():
        assert rule.id == rule.id.lower().replace("_", "-").replace(" ", "-")
        assert rule.severity in ("error", "warning")
        assert rule.summary.endswith(".")
        assert rule.hint.endswith(".")


def test_every_public_name_exists_and_no_other():
    assert all(getattr(errdiag, name).__doc__ for name in dir(errdiag))
    with pytest.raises(AttributeError, match="no attribute 'sacn'"):
        _ = errdiag.sacn
