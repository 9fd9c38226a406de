"""How a log's last lines tell a death from a healthy end."""

import pytest
from checks.logs.log_kit import (
    MODEL,
    SITE,
    TOP,
    caught,
    fault,
    gist,
    prefixed,
    read,
    slurm_cancelled,
    stack,
    steps,
    traceback,
)

SURVIVED, DIED = "warning TimeoutError upload.py:3", "root TimeoutError upload.py:3"
THREAD = ("/usr/lib/python3.12/threading.py", 1075, "_bootstrap_inner", "self.run()")
FILLER = ["copying a shard to the local disk"] * 10_000


@pytest.mark.parametrize(
    ("lines", "category"),
    [
        (["=>> PBS: job killed: walltime 7230 exceeded limit 7200"], "timer"),
        (["TERM_RUNLIMIT: job killed after reaching LSF run time limit."], "timer"),
        (["TERM_MEMLIMIT: job killed after reaching LSF memory usage limit."], "out_of_memory"),
        (["worker-1   0/1     OOMKilled   0     3h"], "out_of_memory"),
        (["GPU 0000:05:00.0: GPU is lost.  Reboot the system to recover this GPU"], "hardware"),
        (["Process finished with exit code 137"], "process"),
        (["Job entrypoint command failed with exit code 1"], "process"),
        (["  Process name: [[7,1],2]", "  Exit code:    4"], "process"),
        (["[rank: 2] Child process with PID 70 terminated with code -9."], "process"),
        (["srun: Job step aborted", "srun: error: gpu-1: tasks 0-3: Terminated"], "process"),
        (["W0304 02:21:41.4 1 preemption_notifier.cc:89] SIGTERM caught at 2026"], "process"),
        (["train.py: error: unrecognized arguments: --rate"], "syntax"),
    ],
)
@pytest.mark.parametrize("filler", [[], FILLER], ids=["small", "large"])
def test_a_death_with_no_traceback(tmp_path, lines, category, filler):
    report = read(tmp_path, filler, steps(), lines, filler)
    assert [(f.root_cause, f.category) for f in report.findings] == [(True, category)]


def test_an_error_record_is_fatal_only_if_it_gives_up(tmp_path):
    assert gist(read(tmp_path, steps(), ["ERROR no space, aborting"])) == ["root logged-error"]
    assert gist(read(tmp_path, steps(), ["ERROR no space for the plot"])) == []


def test_a_lesser_command_may_fail_before_training(tmp_path):
    assert read(tmp_path, ["git command failed with exit code 128"], steps()).passed


@pytest.mark.parametrize(
    "line",
    [
        "prompt: what does CUDA out of memory mean?",
        "If you hit CUDA out of memory, halve the batch",
        "INFO will save when we have received SIGTERM",
        "run.sh: line 9: 4411 Terminated              nvidia-smi -l 5",
    ],
)
def test_a_failure_that_is_only_spoken_of(tmp_path, line):
    assert gist(read(tmp_path, steps(), [line])) == []


@pytest.mark.parametrize(
    "after",
    ["INFO upload succeeded on attempt 2", "INFO train: done", "finished 5 steps"],
)
def test_a_caught_exception_before_a_good_end(tmp_path, after):
    assert gist(read(tmp_path, steps(), caught(), [after])) == [SURVIVED]


@pytest.mark.parametrize("intro", ["ERROR retry limit reached", "WARNING no retry left, giving up"])
def test_the_last_retry_is_no_shrug(tmp_path, intro):
    assert gist(read(tmp_path, steps(), caught(intro=intro))) == [DIED]


@pytest.mark.parametrize("after", ["peak memory at step 4: 3 GB", "cleaning up after batch 9"])
def test_saying_how_far_it_got_is_no_step(tmp_path, after):
    assert gist(read(tmp_path, steps(), caught(), [after])) == [DIED]


def test_the_script_s_next_command_does_not_revive_the_first(tmp_path):
    evaluation = [f"eval batch {n} accuracy 0.1" for n in range(9)]
    report = read(tmp_path, steps(), fault(), evaluation, ["run finished"])
    assert gist(report) == ["root KeyError model.py:7"]


@pytest.mark.parametrize(
    "noise",
    [
        traceback("OSError: busy", ("/usr/lib/multiprocessing/util.py", 3, "_run_finalizers", "f")),
        traceback("BrokenPipeError: x", THREAD, (f"{SITE}/wandb/sdk/client.py", 9, "run", "f")),
        prefixed("W0304 02:21:41.420000 12 convert_frame.py:1233] ", fault()),
        ["UserWarning: called from", *stack(TOP), "ResourceWarning: unclosed file"],
    ],
    ids=["finalizer", "metrics-thread", "in-a-warning", "stack-then-warning"],
)
def test_noise_at_a_healthy_exit(tmp_path, noise):
    assert read(tmp_path, steps(), noise).passed


def test_the_job_s_own_thread_is_no_noise(tmp_path):
    assert not read(tmp_path, steps(), traceback("KeyError: 1", THREAD, MODEL)).passed


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("step    loss     lr", "{}       {}      0.001"),
        ("step,train_loss,top1", "{},{},0.5"),
        ("| Step | Training Loss |", "| {} | {} |"),
        ("  Epoch  GPU_mem  box_loss  Size", "  {}/99  2.3G  {}  640: 100%|#| 8/8 [00:01, 5it/s]"),
        ("", "batch {} last loss: {}"),
    ],
)
@pytest.mark.parametrize("count", [3, 20_000])
def test_a_loss_in_a_column(tmp_path, heading, row, count):
    good, bad = ([row.format(n, loss) for n in range(count)] for loss in ("0.5", "nan"))
    report = read(tmp_path, [heading], good, bad)
    assert gist(report) == ["root non-finite"]
    assert report.findings[0].evidence[0].line == count + 2
    assert gist(read(tmp_path, [heading], good, bad, good, running=True)) == ["warning non-finite"]


def test_a_lasting_nan_comes_before_the_time_limit(tmp_path):
    report = read(tmp_path, steps(), steps(5, loss="nan"), slurm_cancelled("TIME LIMIT"))
    assert gist(report) == ["root non-finite", "error job-stopped"]


def test_only_the_loss_s_column_counts(tmp_path):
    rows = [f"{n}   0.5   inf   nan" for n in range(5)]
    assert gist(read(tmp_path, ["step  loss  best_loss  auc"], rows)) == []
