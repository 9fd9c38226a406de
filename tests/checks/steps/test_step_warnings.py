"""A step's Python warnings are shown once for each step that issued them."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from checks.steps.stepping import batches, scan

from errdiag._checks.steps.jax_indices.probe import Probe


def test_a_warning_in_every_step_is_one_finding(errdiag):
    source = """
        import warnings
        warnings.filterwarnings("ignore", "known")
        dataset = list(range(50))
        def train_step(index):
            warnings.warn("known")
            for repeat in range(20):
                warnings.warn(f"slow at {index}, {repeat}")
            return 1 / (index - 3)
    """
    errdiag.write("train.py", source)
    error, warning = errdiag.report("scan", "train.py", exit=1)["findings"]
    assert (error["indices"], warning["rule"], warning["count"]) == ([3], "python-warning", 50)
    assert (warning["message"], warning["locations"][0]["line"]) == ("slow at 0, 0", 7)


def test_the_warning_of_a_step_that_raised_is_no_exception(errdiag):
    source = """
        import warnings
        dataset = [0]
        def train_step(index):
            warnings.warn("slow")
            return 1 / index
    """
    errdiag.write("train.py", source)
    error, warning = errdiag.report("scan", "train.py", exit=1)["findings"]
    assert error["context"] and not warning.get("context")


def test_replays_add_none():
    def step(batch):
        if torch.is_anomaly_enabled():
            warnings.warn("only in a replay", stacklevel=1)
        if not batch["y"].all():
            warnings.warn("a zero", stacklevel=1)
        return torch.as_tensor(batch["y"]).log().sum()  # born

    scanned = scan(step, None, batches(y=0))
    scanned.assert_born("forward")
    assert {at: [one.message for one in found] for at, found in scanned.warnings.items()} == {
        1: ["a zero"]
    }


def test_the_check_of_indices_adds_none(monkeypatch):
    call, calls = Probe.__call__, []

    def noisy(*arguments):
        calls.append(warnings.warn("ours", stacklevel=1))
        return call(*arguments)

    monkeypatch.setattr(Probe, "__call__", noisy)
    step = jax.jit(lambda batch: jnp.arange(3.0)[batch["ids"]].sum())
    assert scan(step, None, batches()).warnings == {} and calls


def test_numpy_warns_of_what_is_masked_but_does_not_repeat_a_finding():
    def step(batch):
        return np.where(batch["x"] < 0, np.sqrt(-batch["x"]), 0).sum() / batch["y"].min()

    found = scan(step, None, batches(y=0)).warnings
    assert list(found) == [0, 2] and found[0][0].message == "invalid value encountered in sqrt"
