"""However a PyTorch loop is written, its fault has the right step and samples."""

import pytest
from checks.run.run_kit import findings_of

BATCH = [20, 21, 22, 23]
NANS = ("grad_and_an_optimizer", "grad_alone", "attacked", "evaluating_first", "read_by_a_thread")
NANS += ("func_grad", "func_grad_of_each_sample", "one_loss_for_each_sample")
HEALTHY = ("accumulation_by_hand", "input_that_is_trained", "early_stop", "skip_of_a_batch")
HEALTHY += ("func_grad", "slope_in_the_loss", "batch_that_is_copied_and_dropped")
EXPECTED = {
    **{name: [["non-finite", 5, BATCH]] for name in (*NANS, "zipped")},
    "cycled": [["non-finite", 25, BATCH]],
    "caught_in_silence": [["exception", 5, [21]]],
    "caught_with_tuples": [["exception", 5, [21]]],
    "caught_before_an_exit": [["exception", 5, BATCH]],
    "never_cleared": [["stale-gradients", 1, []]],
    "never_applied": [["not-learning", 0, []]],
    "never_stepped": [["not-learning", 0, []]],
    "no_backward": [["not-learning", 0, []]],
    **{f"healthy_{name}": [] for name in HEALTHY},
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return findings_of(tmp_path_factory.mktemp("loops"), "loop_jobs.py", EXPECTED)


@pytest.mark.parametrize("job", EXPECTED)
def test_the_rule_the_step_and_the_samples(found, job):
    assert found(job) == [EXPECTED[job], []]
