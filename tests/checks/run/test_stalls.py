"""What counts as progress, and what a stall does to the job."""

from checks.run.run_kit import BARE, PYTHON, line_of, place, root_of, script

from errdiag._checks.run.records import Look, ProcessRecord
from errdiag._checks.run.stalls import stack_lines
from errdiag._core.failure import Location


def test_stacks_are_listed_by_rank_whichever_process_started_first():
    def record(rank):
        look = Look(locations=(Location("train.py", 10 + rank, "main"),))
        return ProcessRecord(pid=1, parent=0, program="", started=0.0, rank=rank, look=look)

    heads = list(stack_lines([record(1), record(0)]))[::2]
    assert heads == ["  rank 0, after 0 steps:", "  rank 1, after 0 steps:"]


def test_a_stall_is_shown_at_once_and_the_job_goes_on(errdiag):
    body = """
        step()
        while not os.path.exists("go"):  # a logger's heartbeat
            print("still here")
            time.sleep(0.2)
        step()
    """
    process = errdiag.start("run", "--stall", "1", "--", PYTHON, script(errdiag, body, BARE))
    said = process.stderr.readline()
    (errdiag.folder / "go").touch()
    output, _ = process.communicate()
    assert said.startswith("errdiag: there was no progress for 1.0 s: the job is at train.py:")
    assert process.returncode == 0
    assert "warning: hang" in output


def test_a_stall_stays_the_cause_when_the_job_is_then_stopped(errdiag):
    script(errdiag, "step()\ntime.sleep(1000)", BARE)
    process = errdiag.start("run", "--stall", "1", "--", PYTHON, "train.py")
    process.stderr.readline()
    process.terminate()
    assert "root cause: hang" in process.communicate()[0]


def test_a_hang_names_the_thread_that_died_before_it(errdiag):
    body = """
        import queue, threading
        ready = queue.Queue()
        threading.Thread(target=lambda: ready.put({}["shard"])).start()
        step()
        ready.get()
    """
    command = [PYTHON, script(errdiag, body, BARE)]
    finding = root_of(errdiag.report("run", "--timeout", "1", "--", *command, exit=1))
    assert place(finding) == ("train.py", line_of(errdiag, "ready.get"))
    assert finding["context"]["dead_thread"].startswith("KeyError at train.py:")


def test_a_slow_start_evaluation_save_or_compile_is_no_stall(errdiag):
    body = """
        class Slow:
            def __reduce__(self):
                time.sleep(5)
                return int, ()

        def slow_backend(graph, inputs):
            time.sleep(5)
            return graph

        time.sleep(4)
        train([torch.ones(4)])
        for _ in range(20):
            model(torch.ones(4))
            time.sleep(0.25)
        torch.save(Slow(), "model.pt")
        torch.compile(model, backend=slow_backend)(torch.ones(4))
    """
    command = [PYTHON, script(errdiag, body)]
    assert errdiag.report("run", "--timeout", "3", "--", *command, exit=0)["findings"] == []
