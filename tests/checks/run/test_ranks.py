"""Jobs of several ranks and nodes: who failed first, and who waits for whom."""

import json
import os
import signal
import socket
from types import SimpleNamespace

import pytest
from checks.run.run_kit import (
    BARE,
    HEAD,
    PYTHON,
    TORCHRUN,
    line_of,
    place,
    processes_in,
    root_of,
    script,
    wait_for,
)

from errdiag._checks.run.events import failed_nodes
from errdiag._checks.run.records import NodeRecord, RunFault
from errdiag._core.failure import Failure

DDP = f"""{HEAD}
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(model)
loader = DataLoader(Numbers(), 4, sampler=range(rank, 64, 2))
"""
TWO_RANKS = [*TORCHRUN, "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_two_ranks(errdiag, body, *flags, exit=1):
    command = [*TWO_RANKS, "--master-port", free_port(), script(errdiag, body, DDP)]
    return errdiag.report("run", *flags, "--", *command, exit=exit)


def start_two_nodes(errdiag, body, flags=((), ())):
    script(errdiag, body, DDP)
    agent = [*TORCHRUN, "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    watch = ["run", "--format", "json", "--dir", "shared"]
    return [
        errdiag.start(
            *watch, *own, "--", *agent, "--node-rank", n, "train.py", start_new_session=True
        )
        for n, own in enumerate(flags)
    ]


def test_the_rank_that_was_killed_is_blamed_and_not_its_victim(errdiag):
    body = "train(loader, lambda step: rank == 1 and step == 2 and os.kill(os.getpid(), 9))"
    report = run_two_ranks(errdiag, body)
    finding = root_of(report)
    assert (finding["rule"], finding["ranks"], finding["indices"]) == ("crash", [1], [3])
    assert report["headline"].startswith("Rank 1 failed at step 3")
    assert all(f is finding or f["context"]["outcome"] == "victim" for f in report["findings"])


def test_only_the_rank_that_made_a_nan_is_named(errdiag):
    report = run_two_ranks(errdiag, "train(x / (x[0, 0] != 25 / 64) for x in loader)")
    [finding] = report["findings"]
    assert (finding["ranks"], finding["indices"]) == ([1], [3])
    assert finding["sample_indices"] == [25, 27, 29, 31]
    assert report["details"]["run"]["ranks"] == 2


def test_a_rank_that_another_gives_up_on_is_shown_where_it_stands(errdiag):
    body = """
        import datetime
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=3))
        train(loader)
        time.sleep(1000 * rank)
        try:
            dist.all_reduce(torch.ones(1), group=impatient)
        finally:
            import atexit
            atexit.register(time.sleep, 3)  # as a real job is slow to end
    """
    finding = root_of(run_two_ranks(errdiag, body))
    assert (finding["rule"], finding["ranks"]) == ("hang", [1])
    assert place(finding) == ("train.py", line_of(errdiag, "1000"))


def test_ranks_in_different_collectives_are_a_desync(errdiag):
    body = """
        train(x for x in loader if x[0, 0] != 16 / 64)
        dist.barrier()
    """
    finding = root_of(run_two_ranks(errdiag, body, "--timeout", "4"))
    assert (finding["rule"], finding["ranks"]) == ("desync", [0])
    assert place(finding) == ("train.py", line_of(errdiag, "barrier"))


def test_collectives_of_different_sizes_are_a_desync(errdiag):
    body = """
        train(loader)
        dist.all_reduce(torch.ones(8))
        dist.all_reduce(torch.ones(800 if rank else 8))
    """
    finding = root_of(run_two_ranks(errdiag, body, "--timeout", "8"))
    assert finding["rule"] == "desync"
    assert place(finding) == ("train.py", line_of(errdiag, "800"))


def test_the_children_of_spawn_have_ranks(errdiag):
    body = f"""
        def work(rank):
            import torch.distributed as dist
            address = "tcp://127.0.0.1:{free_port()}"
            dist.init_process_group("gloo", address, rank=rank, world_size=2)
            train(DataLoader(Numbers(), 8), lambda step: [0, 0, 0][step + rank] or dist.barrier())

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    finding = root_of(errdiag.report("run", "--", PYTHON, script(errdiag, body), exit=1))
    assert (finding["exception_type"], finding["ranks"]) == ("IndexError", [1])
    assert finding["indices"] == [3]


def test_two_nodes_give_one_verdict_on_a_rank_that_stalls(errdiag):
    body = "train(loader, lambda step: rank == 1 and step == 2 and time.sleep(1000))"
    # So that one node has often ended its rank by the time that the other declares the stall.
    nodes = start_two_nodes(errdiag, body, [["--timeout=5"], ["--timeout=3"]])
    outputs = [node.communicate() for node in nodes]
    said = [line for _, live in outputs for line in live.splitlines() if "errdiag: there" in line]
    assert said and all("while rank 0 waits in all_reduce" in line for line in said)
    reports = [json.loads(report) for report, _ in outputs]
    reports.append(errdiag.report("logs", "shared", exit=1))
    late, waiting = line_of(errdiag, "sleep"), line_of(errdiag, "loss.backward")
    for report in reports:
        [finding] = report["findings"]
        assert (finding["rule"], finding["ranks"]) == ("hang", [1])
        assert f"rank 1 is at train.py:{late}, while rank 0 waits in " in report["headline"]
        assert f" waits in all_reduce at train.py:{waiting}" in report["headline"]
    assert not processes_in(errdiag.folder)


@pytest.mark.parametrize(("died_at", "failed"), [(9.0, ["b"]), (11.0, [])])
def test_a_node_has_not_failed_if_it_died_after_errdiag_ended_its_peer(died_at, failed):
    def node(name, **state):
        times = {"started": 0.0, "updated": 12.0}
        return NodeRecord(name=name, host=name, command_line="", pid=1, **times, **state)

    death = RunFault(failure=Failure("exception", "Connection closed by peer"), time=died_at)
    rank = SimpleNamespace(is_trainer=True, death=death)
    ended = node("a", ended_by="--timeout", ended_at=10.0, exit_code=-15)
    assert [
        n.name for n in failed_nodes([ended, node("b", exit_code=1, processes=[rank])])
    ] == failed


def test_the_records_outlast_every_process(errdiag):
    body = """
        train(x / (x[0, 0] != 9 / 64) for x in loader)
        time.sleep(1000)
    """
    nodes = start_two_nodes(errdiag, body)
    records = errdiag.folder / "shared"
    wait_for(lambda: sum("non-finite" in path.read_text() for path in records.glob("*.json")) == 2)
    processes = processes_in(errdiag.folder)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            os.kill(process.pid, number)
    for node in nodes:
        node.communicate()
    report = errdiag.report("logs", "shared", exit=1)
    assert (root_of(report)["ranks"], root_of(report)["indices"]) == ([1], [1])
    assert [finding["rule"] for finding in report["findings"]] == ["non-finite", "job-stopped"]


def test_a_folder_is_judged_by_its_latest_job_and_does_not_grow_with_steps(errdiag):
    script(errdiag, "for n in range(int(sys.argv[1])): step()\nassert n > 9", BARE)
    sizes = []
    for steps, code in ((5, 1), (50, 0), (50_000, 0)):
        errdiag.report("run", "--dir", "shared", "--", PYTHON, "train.py", steps, exit=code)
        sizes.append(max((errdiag.folder / "shared").glob("*.json")).stat().st_size)
    assert sizes[2] < sizes[1] + 50
    assert errdiag.report("logs", "shared", exit=0)["checked"] == 50_000


@pytest.mark.parametrize("text", ["", "[]", '{"name": 3}'])
def test_a_damaged_record_is_refused(errdiag, text):
    errdiag.write("shared/node.errdiag-run.json", text)
    assert "damaged" in errdiag.report("logs", "shared", exit=2)["error"]["message"]
