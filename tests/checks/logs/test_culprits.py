"""Ranks that only a message, a pid or an absence names, and the advice that goes with a cause."""

import pytest
from checks.logs.log_kit import (
    LOOP,
    MODEL,
    NCCL_REMOTE,
    TOP,
    WAITED,
    caught,
    echo,
    fault,
    gist,
    hello,
    on,
    prefixed,
    read,
    stack,
    steps,
    torchrun_gave_up,
    traceback,
    watchdog,
)

MISSING = "FileNotFoundError: [Errno 2] No such file or directory: 'a'"
XID = "[881.4] NVRM: Xid (PCI:0000:3b:00): 79, pid={}, GPU has fallen off the bus."


def test_two_silent_ranks_among_many(tmp_path):
    timeouts = [line for rank in (0, 2, 3, 4, 5, 7) for line in watchdog(rank)]
    report = read(tmp_path, hello(8), timeouts)
    assert gist(report)[0] == "root hang 1,6"
    assert report.details["logs"]["doubts"]


def test_a_victim_s_parting_words_are_no_cause(tmp_path):
    victim = [*steps(), *caught(WAITED), "CRITICAL exiting"]
    assert gist(read(tmp_path, rank0=victim, rank1=steps(), rank2=victim))[0] == "root hang 1"
    shared = [*hello(3), "ERROR sync failed, aborting", *on(0, echo(WAITED)), *on(2, echo(WAITED))]
    assert gist(read(tmp_path, shared)) == ["root hang 1", "error RuntimeError model.py:9 0,2"]


def test_a_rank_that_gives_up_by_itself_is_the_cause(tmp_path):
    report = read(tmp_path, rank0=echo(), rank1=["ERROR no tokenizer, exiting"])
    assert gist(report)[0] == "root logged-error 1"


def test_a_last_rank_that_never_spoke(tmp_path):
    report = read(tmp_path, *(watchdog(rank) for rank in range(7)))
    assert gist(report)[0] == "root hang 7"
    assert report.details["logs"]["doubts"]


def test_a_rank_that_loses_its_link_before_the_others_time_out(tmp_path):
    report = read(tmp_path, hello(3), on(1, echo(NCCL_REMOTE)), watchdog(0), watchdog(2))
    assert gist(report)[0] == "root DistBackendError model.py:9 1"
    assert report.headline.endswith("check the network of its node.")


def test_each_of_ray_train_s_snippets_has_its_own_ranks(tmp_path):
    group = traceback("ray.train.WorkerGroupError: Training failed due to worker errors:", TOP)
    snippets = ["[Rank 0,1 Error Snippet]:", *echo(), "", "[Rank 2 Error Snippet]:", *fault()]
    report = read(tmp_path, group, snippets)
    assert gist(report) == ["root KeyError model.py:7 2", "error RuntimeError model.py:9 0,1"]


def test_a_node_that_vanishes_from_a_shared_log(tmp_path):
    victims = [line for rank in range(4) for line in on(rank, echo(NCCL_REMOTE))]
    assert gist(read(tmp_path, hello(8), victims))[0] == "root crash 4,5,6,7"


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: NCCL communicator was aborted on rank {0}.  Original reason for failure "
        "was: [Rank {0}] Watchdog caught collective operation timeout",
        "DistBackendError: [{0}] is setting up NCCL communicator and retrieving ncclUniqueId from "
        "[0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout",
    ],
)
def test_victims_with_no_prefix_name_themselves(tmp_path, error):
    report = read(tmp_path, hello(3), echo(error.format(1)), echo(error.format(2)))
    assert gist(report)[0] == "root hang 0"


@pytest.mark.parametrize("pid", [502, 9], ids=["by-pid", "by-failed-kernel"])
def test_the_kernel_s_log_gets_its_rank_from_the_job_s(tmp_path, pid):
    failed = on(1, fault("RuntimeError: CUDA error: unspecified launch failure"))
    report = read(tmp_path, job=[*failed, *torchrun_gave_up(1, 1)], dmesg=[XID.format(pid)])
    assert gist(report)[0] == "root system-fault 1"
    assert report.findings[0].message.startswith("NVRM")


def test_ray_names_the_worker_that_it_killed_for_memory(tmp_path):
    table = [f"- (ip=10.0.0.1, pid={70 + n}) world_rank={n}, local_rank={n}" for n in range(2)]
    error = (
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.\n"
        "Memory on the node (IP: 10.0.0.1) where the task (name=Worker, pid=71) was running"
    )
    assert gist(read(tmp_path, table, fault(error))) == ["root OutOfMemoryError model.py:7 1"]


@pytest.mark.parametrize(
    "prefix",
    [
        "[12:00:01] [rank{}]: ",
        "Mar 04 02:21:41 [rank{}]: ",
        "2026-03-04 02:21:41,120 [rank{}]: ",
        "[1,mpirank:{},algo-1]<stderr>:",
    ],
)
def test_further_prefixes(tmp_path, prefix):
    report = read(tmp_path, prefixed(prefix.format(0), echo()), prefixed(prefix.format(1), fault()))
    assert gist(report) == ["root KeyError model.py:7 1", "error RuntimeError model.py:9 0"]


def test_a_jax_callback_resolves_to_its_own_error(tmp_path):
    logged = ["ERROR jax.pure_callback failed", *traceback("KeyError: 1", MODEL)]
    lead = "jax.errors.JaxRuntimeError: INTERNAL: CpuCallback error calling callback: "
    outer = traceback(f"{lead}Traceback (most recent call last):", TOP, LOOP)
    report = read(tmp_path, logged, outer, stack(TOP, LOOP, MODEL), ["KeyError: 1"])
    assert gist(report) == ["root KeyError model.py:7"]


def test_srun_s_clearing_up_is_no_cancellation(tmp_path):
    cancelled = "slurmstepd: error: *** STEP 7.0 ON gpu-1 CANCELLED AT 2026-03-04T02:30:00 ***"
    assert gist(read(tmp_path, on(1, fault()), [cancelled])) == ["root KeyError model.py:7 1"]
    assert gist(read(tmp_path, steps(), [cancelled])) == ["root job-stopped"]


def test_only_a_dataset_s_failure_gets_a_dataset_s_hint(tmp_path):
    in_dataset = traceback(MISSING, TOP, ("/job/data.py", 4, "__getitem__", "open(path)"))
    assert "dataset's index" in read(tmp_path, in_dataset).findings[0].hint
    assert "every node" in read(tmp_path, fault(MISSING)).findings[0].hint
    assert "went on" in read(tmp_path, caught(MISSING), steps()).findings[0].hint


def test_the_headline_s_advice_stands_by_itself(tmp_path):
    headline = read(tmp_path, fault("OSError: [Errno 5] Input/output error")).headline
    assert "file system failed to read: check it" in headline


def test_the_headline_gives_nccl_s_last_error(tmp_path):
    error = f"{NCCL_REMOTE}\nLast error:\nNET/IB: Got completion from peer a with error 12"
    assert "(NET/IB: Got completion" in read(tmp_path, on(1, echo(error))).headline
