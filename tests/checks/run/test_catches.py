"""An error that the script catches is its death if training never went on, and else a warning."""

import pytest
from checks.run.run_kit import BARE, PYTHON, findings_of, line_of, place, root_of, script

BATCH, FIRST = [20, 21, 22, 23], [0, 1, 2, 3]
TOLD = ("printed", "warned", "logged_to_a_file", "printed_through_a_tee", "printed_before_a_break")
TOLD += ("printed_before_an_evaluation", "the_rest_skipped")
HEALTHY = ("probe", "metric_that_is_undefined", "end_of_an_epoch", "ways_to_stop")
HEALTHY += ("fallback_in_a_helper", "evaluation_on_the_training_data", "export_that_fails")
HEALTHY += ("fallback_in_the_model", "fallback_in_the_loop")
SURVIVED = ("one_of_a_sweep", "skipped_in_a_helper", "skipped_for_its_memory")
SURVIVED += ("skipped_by_a_guard", "skipped_by_its_own_check")
EXPECTED = {
    **{name: [["exception", 5, BATCH]] for name in TOLD},
    "printed_with_no_loader": [["exception", 5, []]],
    "printed_beside_the_loop_after_the_update": [["exception", 5, []]],
    "the_rest_skipped_with_no_loader": [["exception", 5, []]],
    "printed_in_the_first_step": [["exception", 0, FIRST]],
    "all_skipped": [["exception", 0, FIRST]],
    "all_skipped_by_a_guard": [["exception", 0, FIRST]],
    "two_skipped": [["survived", 5, [*BATCH, 76, 77, 78, 79]]],
    "two_skipped_with_no_loader": [["survived", 5, []]],
    "unreadable_and_skipped": [["survived", 5, [21]]],
    **{name: [["survived", 5, BATCH]] for name in SURVIVED},
    **{f"healthy_{name}": [] for name in HEALTHY},
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    names = [*EXPECTED, "the_rest_skipped_in_silence"]
    return findings_of(tmp_path_factory.mktemp("catches"), "catch_jobs.py", names)


@pytest.mark.parametrize("job", EXPECTED)
def test_the_outcome_the_step_and_the_samples(found, job):
    assert found(job) == [EXPECTED[job], []]


def test_batches_that_were_skipped_in_silence_are_not_passed_as_checked(found):
    findings, [sentence] = found("the_rest_skipped_in_silence")
    assert (findings, sentence[:20]) == ([], "The last 15 batches ")


SKIPPING = """
    for step, x in enumerate(DataLoader(Numbers(), 4)):
        try:
            loss = model(x[:, :3] if step in {bad} else x).pow(2).mean()
        except RuntimeError as error:
            print("skipping:", error)
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("bad", "severity", "count"), [("(2, 9)", "warning", 2), ("range(2, 16)", "error", 14)]
)
def test_skipped_steps_are_one_finding(errdiag, bad, severity, count):
    script(errdiag, SKIPPING.format(bad=bad))
    report = errdiag.report("run", "--", PYTHON, "train.py", exit=int(severity == "error"))
    [finding] = report["findings"]
    assert (finding["severity"], finding["count"], finding["indices"]) == (severity, count, [2])
    assert place(finding) == ("train.py", line_of(errdiag, "x[:, :3]"))


def test_an_error_that_is_told_on_its_way_out_keeps_its_outer_frames(errdiag):
    body = """
        def main():
            try:
                train([torch.ones(4), torch.ones(3)])
            finally:
                print("closing")

        main()  # the outermost
    """
    script(errdiag, body)
    [finding] = errdiag.report("run", "--", PYTHON, "train.py", exit=1)["findings"]
    assert finding["locations"][-1]["line"] == line_of(errdiag, "the outermost")


def test_a_later_error_is_not_taken_for_one_that_was_caught(errdiag):
    body = """
        try:
            train([torch.ones(4), torch.ones(3)])
        except RuntimeError:
            print("failed")
        raise RuntimeError("nothing to save")
    """
    script(errdiag, body)
    report = errdiag.report("run", "--", PYTHON, "train.py", exit=1)
    assert root_of(report)["message"] == "nothing to save"
    assert [finding["severity"] for finding in report["findings"]] == ["error", "warning"]


def test_a_jax_step_that_raises_and_is_caught(errdiag):
    body = """
        import jax, jax.numpy as jnp

        @jax.jit
        def step(w, x):
            return w - 0.1 * jax.grad(lambda w: ((x @ w - 1) ** 2).mean())(w)

        w = jnp.zeros(4)
        try:
            for width in (4, 4, 3, 4):
                w = step(w, jnp.ones((2, width)))
        except Exception as error:
            print("training failed:", error)
    """
    script(errdiag, body, head="")
    finding = root_of(errdiag.report("run", "--", PYTHON, "train.py", exit=1))
    assert (place(finding), finding["indices"]) == (("train.py", line_of(errdiag, "x @ w")), [2])


def test_a_log_handler_finds_the_line_that_logged(errdiag):
    body = """
        import logging

        class NamesItsCaller(logging.Handler):
            def emit(self, record):
                frame = sys._getframe(1)
                while frame.f_code.co_filename == logging.__file__:
                    frame = frame.f_back
                print("logged by", frame.f_code.co_name)

        logging.root.addHandler(NamesItsCaller())
        step()
        logging.error("something")
    """
    script(errdiag, body, BARE)
    assert errdiag("run", "--", PYTHON, "train.py").stdout.startswith("logged by <module>\n")


def test_output_that_the_script_never_flushes_is_kept(errdiag):
    body = """
        import types
        step()
        sys.stdout = types.SimpleNamespace(write=lambda text: sys.__stdout__.write(text), flush=int)
        print("the last words")
    """
    script(errdiag, body, BARE)
    process = errdiag("run", "--", "env", "-u", "PYTHONUNBUFFERED", PYTHON, "train.py")
    assert process.stdout.startswith("the last words\n")


@pytest.mark.parametrize("stop", ["breakpoint()", "pdb.post_mortem()"])
def test_a_debugger_in_a_handler_keeps_its_variables(errdiag, stop):
    body = f"""
        import pdb

        def main():
            for x in (torch.ones(4), torch.ones(3)):
                marker = float("nan")
                try:
                    model(x).sum().backward() if len(x) == 4 else x[7]
                except IndexError:
                    {stop}
                    pass
                optimizer.step()
            print("kept", marker)

        main()
    """
    script(errdiag, body)
    stdout = errdiag("run", "--", PYTHON, "train.py", input="p marker\np len(x)\nc\n").stdout
    assert "(Pdb) nan\n(Pdb) 3\n(Pdb) kept nan" in stdout
