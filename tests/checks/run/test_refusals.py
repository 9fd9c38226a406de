"""A loss or a gradient that the script refuses is an error if training never went on."""

import pytest
from checks.run.run_kit import PYTHON, findings_of, line_of, place, root_of, script

BATCH = [20, 21, 22, 23]
REFUSED = ("left", "left_in_silence", "skipped", "skipped_in_silence")
HEALTHY = ("talk_of_infinity", "saliency_after_training", "accumulation_that_grows")
HEALTHY += ("gradients_that_overflow_now_and_then",)
EXPECTED = {
    **{f"refused_and_{name}": [["non-finite", 5, BATCH]] for name in REFUSED},
    "refused_and_left_with_no_loader": [["non-finite", 5, []]],
    "refused_and_left_in_red": [["non-finite", 5, []]],
    "the_rest_refused": [["non-finite", 5, BATCH]],
    "gradient_refused_and_left": [["non-finite", 5, BATCH]],
    "accumulated_gradient_refused_and_left": [["non-finite", 5, BATCH]],
    "the_last_gradients_refused": [["non-finite", 70, [280, 281, 282, 283]]],
    "gradients_refused_and_cleared": [["not-learning", 5, []]],
    **{f"healthy_{name}": [] for name in HEALTHY},
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return findings_of(tmp_path_factory.mktemp("refusals"), "refusal_jobs.py", EXPECTED)


@pytest.mark.parametrize("job", EXPECTED)
def test_the_rule_the_step_and_the_samples(found, job):
    assert found(job) == [EXPECTED[job], []]


REFUSING = """
    X = torch.rand(64, 4)
    X[21, 2] = -1
    for x in DataLoader(X, 4):
        loss = model(x.log()).pow(2).mean()
        if loss.isnan():
            {}
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(("way", "severity"), [("break", "error"), ("continue", "warning")])
def test_a_refused_loss_is_an_error_unless_training_goes_on(errdiag, way, severity):
    script(errdiag, REFUSING.format(way))
    report = errdiag.report("run", "--", PYTHON, "train.py", exit=int(severity == "error"))
    [finding] = report["findings"]
    assert (finding["rule"], finding["severity"]) == ("non-finite", severity)
    assert (finding["indices"], finding["sample_indices"]) == ([5], BATCH)


def test_a_refused_loss_is_traced_to_its_line_and_sample(errdiag):
    script(errdiag, REFUSING.format("break"))
    report = errdiag.report("run", "--trace-step", "5", "--", PYTHON, "train.py", exit=1)
    finding = root_of(report)
    assert place(finding) == ("train.py", line_of(errdiag, "x.log()"))
    assert finding["sample_indices"] == [21]


def test_a_refused_gradient_is_traced_to_its_line(errdiag):
    body = """
        for step, x in enumerate(DataLoader(Numbers(), 4)):
            optimizer.zero_grad()
            (model(x) * (step != 5)).abs().sqrt().mean().backward()
            if not model.weight.grad.isfinite().all():
                sys.exit(print("the gradient is not finite"))
            optimizer.step()
    """
    script(errdiag, body)
    finding = root_of(errdiag.report("run", "--trace-step", "5", "--", PYTHON, "train.py", exit=1))
    assert place(finding) == ("train.py", line_of(errdiag, ".sqrt()"))
    assert (finding["phase"], finding["indices"]) == ("backward", [5])
