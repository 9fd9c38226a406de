"""A failure that the job outlived is a warning, and one that it died of is an error."""

import json

import pytest
from checks.logs.log_kit import (
    CUDA_MEMORY,
    MODEL,
    TOP,
    caught,
    echo,
    fault,
    gist,
    hello,
    on,
    prefixed,
    read,
    slurm_cancelled,
    steps,
    torchrun_gave_up,
    torchrun_saw,
    traceback,
    watchdog,
)

SURVIVED, DIED = "warning TimeoutError upload.py:3", "root KeyError model.py:7"
FINISHED = ["training finished"]
RUNPY = ("<frozen runpy>", 198, "_run_module_as_main", "")


def bar(*positions):
    return ["".join(f"\r {n}%|#| {n}/100 [00:01<00:09, 9.0it/s]" for n in positions)]


@pytest.mark.parametrize(
    "line",
    [
        "config: fail_on_error=False max_errors=10 timeout=600 detect_nan=True clip=inf",
        "step 3 loss 0.2 best_loss=inf error_rate=0.4 nan_count=0 min_loss: inf loss_scale=inf",
        "Best validation loss: inf",
        "val_loss improved from inf to 0.31",
        "will stop if loss is nan",
        "{'loss': 1.2, 'grad_norm': nan, 'epoch': 0.1}",
        "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768",
        "loss information is written to inference/loss_info.json",
        "INFO watching for CUDA out of memory errors",
        "GPU 0: 0 uncorrectable ECC errors, no Xid",
        "gpu-1:9:9 [0] NCCL INFO NET/IB : No device found.",
        "gpu-1:9:9 [0] misc/ibvwrap.cc:94 NCCL WARN Failed to open libibverbs.so[.1]",
        "NVRM: Xid (PCI:0000:3b:00): 63, pid=1, Row Remapper: New row marked for remapping",
        "E0000 00:00:1.1 9 cuda_dnn.cc:8310] Unable to register cuDNN factory: already registered",
        "/env/x.py:12: UserWarning: an OutOfMemoryError may follow",
        "FutureWarning: this is deprecated",
        'grep -c "Traceback (most recent call last):" found none',
        "Killed 0 stale workers",
        "the run is not cancelled at 2000 steps due to time limit settings",
        '"OOMKilled": false,',
        "Error: 0.031",
        "sample: a Segmentation fault is what happens when",
        "LOG_LEVEL=CRITICAL",
        "WARNING retrying after Connection reset by peer",
        "srun: job 7 queued and waiting for resources",
    ],
)
def test_alarming_words_alarm_nobody(tmp_path, line):
    assert gist(read(tmp_path, steps(), [line])) == []
    assert gist(read(tmp_path, [line], steps(), FINISHED)) == []


@pytest.mark.parametrize(
    "after",
    [
        steps(5, 1),
        bar(5, 6, 7),
        FINISHED,
        ["{'loss': 0.4, 'epoch': 0.2}"],
        ["Epoch [3/10] acc 0.5"],
        [json.dumps({"step": 6, "accuracy": 0.5})],
    ],
)
def test_a_caught_exception_is_survived_if_training_goes_on(tmp_path, after):
    report = read(tmp_path, steps(), caught(), after, running=True)
    assert gist(report) == [SURVIVED]
    assert report.passed


@pytest.mark.parametrize(
    "after",
    [
        [],
        bar(5),
        ["wandb: Run summary:", "wandb: loss 0.3", "wandb: step 5", "Job finished", "Done."],
        ["saving an emergency checkpoint at step 5", "exiting at step 5"],
    ],
)
def test_a_caught_exception_with_no_training_after_it_is_an_error(tmp_path, after):
    report = read(tmp_path, steps(), bar(3, 4), caught(), after)
    assert gist(report) == ["root TimeoutError upload.py:3"]
    assert report.details["logs"]["doubts"]


@pytest.mark.parametrize(
    "intro", ["WARNING could not upload", "Exception ignored in: <function __del__>", "will retry"]
)
def test_a_last_exception_that_the_program_shrugs_off_is_a_warning(tmp_path, intro):
    assert gist(read(tmp_path, steps(), caught(intro=intro))) == [SURVIVED]


def test_an_exit_code_shows_that_a_caught_exception_was_fatal(tmp_path):
    report = read(tmp_path, hello(2), caught(), steps(5, 1), torchrun_gave_up(1, 1, [0]))
    assert gist(report) == ["root TimeoutError upload.py:3 1"]


def test_a_caught_exception_is_not_blamed_for_a_kill(tmp_path):
    report = read(tmp_path, steps(), caught(), torchrun_gave_up(-9, 1, [0]))
    assert gist(report) == ["root crash 1", SURVIVED]


def test_an_exception_that_is_logged_and_raised_again_counts_once(tmp_path):
    logged = ["ERROR step failed", *traceback("KeyError: 'label'", MODEL)]
    report = read(tmp_path, steps(), logged, fault())
    assert gist(report) == [DIED]
    assert report.findings[0].count == 1


def test_the_same_exception_can_be_survived_and_then_fatal(tmp_path):
    logged = ["ERROR step failed", *traceback("KeyError: 'label'", MODEL)]
    report = read(tmp_path, logged, steps(), logged, steps(5), fault())
    assert gist(report) == [DIED, "warning KeyError model.py:7"]
    assert [finding.count for finding in report.findings] == [1, 2]


@pytest.mark.parametrize(
    "log",
    [
        [*steps(), *fault(), *steps(5, 1), *bar(5, 6), "Job finished"],
        [*steps(), *fault(), *FINISHED],
        [*steps(), *traceback("KeyError: 'label'", RUNPY, TOP, MODEL), *steps(5, 50)],
        [*fault(), "resuming from checkpoint 3", *steps(0, 50)],
        ["WARNING the disk is slow", *fault()],
    ],
    ids=["last-output", "script-goes-on", "late-flush", "stdout-pasted-below", "after-a-warning"],
)
def test_output_after_an_uncaught_exception_need_not_be_survival(tmp_path, log):
    assert gist(read(tmp_path, log)) == [DIED]


def test_other_ranks_training_on_do_not_revive_a_dead_one(tmp_path):
    assert gist(read(tmp_path, steps(), on(1, fault()), steps(5, 20), FINISHED)) == [f"{DIED} 1"]
    assert gist(read(tmp_path, rank0=[*steps(), *FINISHED], rank1=fault())) == [f"{DIED} 1"]
    assert gist(read(tmp_path, hello(2), steps(), fault(), steps(5, 20), echo()))[0] == DIED


def test_an_exception_caught_at_the_top_of_the_script_is_survived(tmp_path):
    in_loop = ("/job/train.py", 90, "<module>", "step(batch)")
    assert read(tmp_path, steps(), traceback("KeyError: 1", in_loop, MODEL), steps(5)).passed
    assert read(tmp_path, steps(), fault(), steps(5, 2000)).passed
    assert read(tmp_path, fault("ModuleNotFoundError: No module named 'apex'"), steps()).passed
    assert read(tmp_path, ["ERROR bad batch"], fault(), steps(5, 1)).passed


def test_a_known_message_that_training_follows_is_a_warning(tmp_path):
    retry = ["CUDA out of memory at step 5, retrying with a batch of 16"]
    assert gist(read(tmp_path, steps(), retry, steps(5))) == ["warning system-fault"]


CRASH = [*steps(), *on(1, fault(CUDA_MEMORY)), *on(0, echo())]
OUTLIVED = ["warning OutOfMemoryError model.py:7 1", "warning RuntimeError model.py:9 0"]


@pytest.mark.parametrize(
    "between",
    [
        torchrun_saw(1, 1, [0]),
        torchrun_gave_up(1, 1, [0]),
        ["[default] Worker group FAILED. 2/3 attempts left; will restart worker group"],
        ["Resuming from checkpoint step-4"],
        hello(2),
    ],
    ids=["torchrun", "shell-loop", "verbose-torchrun", "resume", "second-hello"],
)
def test_a_restart_turns_the_crash_into_a_warning(tmp_path, between):
    report = read(tmp_path, hello(2), CRASH, between, steps(4))
    assert sorted(gist(report)) == OUTLIVED
    assert report.passed


def test_a_killed_rank_and_a_timeout_can_be_outlived_too(tmp_path):
    first, second = torchrun_saw(-9, 1, [0]), [*watchdog(0), *torchrun_saw(-6, 0, [1])]
    report = read(tmp_path, steps(), first, steps(), second, steps(), FINISHED)
    assert sorted(gist(report)) == ["warning crash 1", "warning peer-failure 0"]


def test_the_last_attempt_holds_the_root_cause(tmp_path):
    report = read(tmp_path, CRASH, torchrun_saw(1, 1), on(0, fault()), torchrun_gave_up(1, 0, [1]))
    assert gist(report)[0] == f"{DIED} 0"
    assert sorted(gist(report)[1:]) == OUTLIVED


def test_a_restart_that_shows_nothing_yet_is_no_recovery(tmp_path):
    assert not read(tmp_path, hello(2), CRASH, torchrun_saw(1, 1), hello(2)).passed


def test_a_node_that_prints_no_steps_is_restarted_with_the_one_that_does(tmp_path):
    later = [f"2026-03-04 02:3{n}:00 {line}" for n, line in enumerate(steps())]
    report = read(
        tmp_path,
        node0=[*on(0, echo()), *torchrun_saw(1, 0), *later],
        node1=[*on(1, fault(CUDA_MEMORY)), *torchrun_saw(1, 0)],
    )
    assert sorted(gist(report)) == OUTLIVED


def test_only_the_last_of_torchrun_s_attempt_folders_counts(tmp_path):
    files = {
        "run/attempt_0/0/stderr": on(0, echo()),
        "run/attempt_0/1/stderr": on(1, fault(CUDA_MEMORY)),
        "run/attempt_1/0/stdout": steps(),
    }
    assert sorted(gist(read(tmp_path, **files))) == OUTLIVED


def test_a_requeued_job_outlives_its_preemption_but_a_graceful_stop_does_not(tmp_path):
    def training(hour):
        return [f"2026-03-04 {hour}:30:0{n + 1} {line}" for n, line in enumerate(steps())]

    stop = slurm_cancelled("PREEMPTION", "02:30:00")
    assert gist(read(tmp_path, steps(), stop, training("04"))) == ["warning job-stopped"]
    assert gist(read(tmp_path, steps(), stop, training("02"))) == ["root job-stopped"]


def test_standard_output_speaks_for_standard_error(tmp_path):
    assert read(tmp_path, **{"job.out": [*steps(), *FINISHED], "job.err": caught()}).passed
    assert not read(tmp_path, **{"job.out": steps(), "job.err": fault()}).passed


def test_a_pass_says_when_the_log_does_not_show_the_end(tmp_path):
    assert "whether the job finished" in read(tmp_path, steps()).not_checked[0]
    assert read(tmp_path, steps(), FINISHED).not_checked == []


@pytest.mark.parametrize(
    "form",
    [
        "step 9 loss {}",
        "step=9 loss={}",
        "{{'loss': {}, 'grad_norm': 1.0}}",
        "{{'loss': '{}', 'epoch': '1'}}",
        "Epoch: [0][9/99] Loss {} (0.5)",
        " iteration 9/ 99 | lm loss: {} | loss scale: 1.0 |",
        "\r 9%|#| 9/99 [00:01<00:09, 9.0it/s, train/loss_step={}]",
        "loss: tensor({}, device='cuda:0')",
        "step: 9 \x1b[32mloss:\x1b[0m   {}",
        "eval_loss = {}",
    ],
)
@pytest.mark.parametrize("bad", ["nan", "NaN"])
def test_a_loss_that_stays_non_finite_is_an_error(tmp_path, form, bad):
    good, turned = [form.format("0.5")] * 3, [form.format(bad)] * 3
    report = read(tmp_path, good, turned, FINISHED)
    assert gist(report) == ["root non-finite"]
    assert report.findings[0].evidence[0].line == 4
    assert gist(read(tmp_path, good, turned, good, running=True)) == ["warning non-finite"]


@pytest.mark.parametrize("name", ["Cost:", "train nll"])
def test_a_step_s_loss_may_have_another_name(tmp_path, name):
    good, bad = ([f"Epoch {n} | {name} {value}" for n in range(3)] for value in ("0.5", "nan"))
    assert gist(read(tmp_path, good, bad)) == ["root non-finite"]
    assert gist(read(tmp_path, bad, good)) == ["warning non-finite"]
    assert gist(read(tmp_path, good, ["estimated cost: nan", "step 4 time cost: nan"])) == []
    assert read(tmp_path, bad).findings[0].field == name.lower().split()[-1].rstrip(":")


def test_losses_in_json_and_infinite_ones(tmp_path):
    records = [json.dumps({"step": n, "loss": loss}) for n, loss in enumerate([1, 1e999, 1e999])]
    assert read(tmp_path, records).headline.startswith("The loss turned infinite at step 1 and")


def test_a_held_out_loss_may_start_out_infinite(tmp_path):
    assert gist(read(tmp_path, ["loss 1 val_loss=inf", "loss 1 val_loss=0.5"])) == []


def test_one_rank_s_loss_can_stay_nan_beside_the_others(tmp_path):
    lines = [f"rank {r} step {n} loss {'nan' if r else 1}" for n in range(3) for r in (1, 0)]
    assert gist(read(tmp_path, lines)) == ["root non-finite 1"]
    labelled = [*prefixed("1: ", steps(loss="nan")), *prefixed("0: ", steps())]
    assert gist(read(tmp_path, labelled)) == ["root non-finite 1"]


def test_a_skipped_step_is_survived(tmp_path):
    report = read(tmp_path, ["WARNING loss is nan, skipping"], ["step 6 accuracy 0.5"])
    assert gist(report) == ["warning non-finite"]


def test_a_lasting_nan_is_the_cause_of_what_it_can_lead_to(tmp_path):
    diverged = [*steps(), *steps(5, loss="nan")]
    sampling = fault("RuntimeError: probability tensor contains either `inf`, `nan`")
    assert gist(read(tmp_path, diverged, sampling))[0] == "root non-finite"
    disk = fault("OSError: [Errno 28] No space left on device")
    assert gist(read(tmp_path, diverged, disk)) == ["root OSError model.py:7", "error non-finite"]


@pytest.mark.parametrize("label", ["{}: ", "step{}: ", "epoch-{}: "])
def test_a_step_number_before_a_colon_is_no_rank(tmp_path, label):
    lines = [f"{label.format(n)}loss {loss}" for n, loss in enumerate(["1", "nan", "1", "1"])]
    assert gist(read(tmp_path, lines)) == ["warning non-finite"]


@pytest.mark.parametrize("remark", ["NaN loss detected, stopping", "Loss is nan, stopping"])
def test_a_remark_on_a_nan_is_an_error_only_if_training_ends_there(tmp_path, remark):
    assert gist(read(tmp_path, steps(), [remark])) == ["root non-finite"]
    assert gist(read(tmp_path, [remark], ["step 9 train_loss 0.5"])) == ["warning non-finite"]
    assert gist(read(tmp_path, steps(), ["no NaN loss detected"])) == []


def test_steps_that_hydra_flushes_after_its_traceback_are_no_survival(tmp_path):
    hydra = caught(intro="Error executing job with overrides: []")
    assert gist(read(tmp_path, steps(), hydra, steps(5, 50))) == ["root TimeoutError upload.py:3"]


def test_the_zero_that_transformers_prints_for_a_nan(tmp_path):
    lines = [f"{{'loss': {loss}, 'grad_norm': nan, 'epoch': 0.1}}" for loss in (0.05, 0.0, 0.0)]
    report = read(tmp_path, lines, ["wandb: loss 0.05"])
    assert (gist(report), report.findings[0].evidence[0].line) == (["root non-finite"], 2)


def test_a_timed_stack_dump_that_training_follows_is_a_warning(tmp_path):
    dump = ["Timeout (0:05:00)!", "Thread 0x1 (most recent call first):"]
    dump += ['  File "/job/data.py", line 4 in read']
    assert gist(read(tmp_path, dump, steps(0, 2))) == ["warning hang data.py:4"]


def test_restoring_a_checkpoint_does_not_cure_a_nan(tmp_path):
    log = [*steps(), *caught(), *steps(5, loss="nan"), "Restoring states from the checkpoint"]
    assert gist(read(tmp_path, log))[0] == "root non-finite"
