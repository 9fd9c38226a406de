"""The forms of a step, its exceptions, and NumPy steps."""

from types import SimpleNamespace

import numpy as np
import pytest
from checks.steps.stepping import batches, scan

from errdiag import errors
from errdiag._diagnose.grouping import to_finding


def zeros():
    return np.zeros(3), {"m": np.zeros(3)}


@pytest.mark.parametrize(
    ("step", "init", "message"),
    [
        (lambda state, batch: 0, None, "no init_state"),
        (lambda state, batch, key: 0, zeros, "cannot be called with"),
        (lambda state, batch: 0, lambda seed: 0, "without arguments"),
        (lambda state, batch: 1.0, zeros, "one float, not a pair"),
        (lambda state, batch: (state, 1.0, {}), zeros, "a tuple of 3"),
        (lambda state, batch: None, zeros, "returned None"),
        (lambda state, batch: (1.0, state), zeros, "state second"),
        (lambda state, batch: state, zeros, "state alone"),
        (lambda batch: "done", None, "returned no number"),
    ],
)
def test_a_step_of_the_wrong_form_is_refused(step, init, message):
    with pytest.raises(errors.ConfigError, match=message) as raised:
        scan(step, init, batches())
    assert raised.value.hint


def test_an_init_function_beside_a_step_that_takes_only_a_batch():
    assert scan(lambda batch, scale=2.0: scale, zeros, batches()[:1]).losses == [2.0]
    with pytest.raises(errors.ConfigError, match="takes no state"):
        scan(lambda batch: 0.0, zeros, batches(), init="zeros")


def test_a_long_list_of_metrics_is_examined():
    metrics = {"loss": 1.0, "each": [0.0] * 1000 + [np.nan]}
    assert "each[1000]" in scan(lambda batch: metrics, None, [0]).only_failure(0).message


@pytest.mark.parametrize(
    "metrics",
    [
        2,
        np.float16(2),
        np.array([1.0, 3.0]),
        (2.0, {"aux_loss": 0.5}),
        {"tokens": np.array(7), "nll": 2.0},
        {"accuracy": 0.5, "loss_scale": 8.0, "aux_loss": 1.0, "train/loss": 2.0},
        {"logits": np.ones(3), "nll": 2.0},
        SimpleNamespace(accuracy=0.5, loss=2.0),
    ],
)
def test_the_loss_is_found_among_the_metrics(metrics):
    assert scan(lambda batch: metrics, None, batches()[:1]).losses == [2.0]


def test_a_step_that_returns_no_loss_is_judged_by_its_state_and_says_so():
    scanned = scan(lambda state, batch: (state, None), zeros, batches())
    assert scanned.caveats == ["The loss: a step did not return one."]


def test_a_step_with_no_model_in_sight_says_so():
    [caveat] = scan(lambda batch: 1.0, None, [0]).caveats
    assert caveat.startswith("The model's weights")


def test_numpy_passes_over_what_is_masked_in_every_step():
    def step(batch):
        harmless = np.where(batch["x"] < 0, np.sqrt(-batch["x"]), 0)
        target = batch["y"]
        rate = 1 / target  # born
        return (rate - rate.mean()).sum() + harmless.sum()

    failure = scan(step, None, batches(y=0)).assert_born("forward")
    assert failure.context["operands"][0].startswith("target: float32[4] from 0 to")


def test_numpy_names_the_key_of_the_batch():
    def step(batch):
        return float((batch["x"].T @ batch["y"]).sum())

    assert scan(step, None, batches(y=np.nan)).only_failure().field == "y"


def test_numpy_still_raises_where_the_user_asked_it_to():
    with np.errstate(divide="raise"):
        scanned = scan(lambda batch: np.log(batch["y"]).sum(), None, batches(y=0))
    assert scanned.only_failure().exception_type == "FloatingPointError"


def test_a_nan_of_plain_python_is_reported_without_a_line():
    scanned = scan(lambda batch: float(batch), None, ["1", "nan", "1"])
    assert "No line was found" in scanned.only_failure().message


def raising(error):
    def step(batch):
        loss = float(batch)
        if loss != 1:
            raise error
        return loss

    return step


class EasyDeLBreakRequest(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "loss", "severity"),
    [
        (errors.BreakRequest("the budget is spent"), "2", "warning"),
        (errors.BreakRequest("finance info is done"), "2", "warning"),
        (errors.BreakRequest("stopping"), "nan", "error"),
        (EasyDeLBreakRequest("NaN Loss"), "2", "error"),
        (EasyDeLBreakRequest("non-finite gradients"), "2", "error"),
    ],
)
def test_a_break_request_is_an_error_only_for_a_non_finite_value(error, loss, severity):
    finding = to_finding(scan(raising(error), None, ["1", loss]).only_failure())
    assert (finding.rule, finding.category) == ("break-request", "break_request")
    assert finding.severity == severity


@pytest.mark.parametrize(
    ("error", "category", "poisoned"),
    [
        (SystemExit(1), "process", False),
        (errors.TimerError("slow"), "timer", False),
        (type("EasyDeLComputeError", (Exception,), {})("bad"), "compute", False),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "out_of_memory", False),
        (RuntimeError("CUDA error: device-side assert triggered"), "compute", True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "compute", True),
    ],
)
def test_an_exception_is_a_result(error, category, poisoned):
    scanned = scan(raising(error), None, ["1", "2", "1"])
    assert to_finding(scanned.only_failure()).category == category
    assert (scanned.outcomes[1].exception, scanned.outcomes[1].poisoned) == (error, poisoned)


def test_an_interrupt_is_no_result():
    with pytest.raises(KeyboardInterrupt):
        scan(raising(KeyboardInterrupt()), None, ["2"])
