"""A watched job runs as it would alone: its bits, its text, its signals and its processes."""

import itertools
import os
import signal
import subprocess

import pytest
from checks.run.run_kit import BARE, PYTHON, processes_in, root_of, script, wait_for

import errdiag as library

EVERYTHING = """
    import hashlib, torch._dynamo
    from torch._dynamo.utils import counters

    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")

    @torch.compile(backend="eager")
    def whole_step(x):
        loss = model(x).pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    loader = DataLoader(Numbers(), 2, shuffle=True, num_workers=1)
    for x in loader:
        whole_step(x)
    for x in loader:
        scaler.scale(model(x).pow(2).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    state = [*model.parameters(), torch.get_rng_state()]
    print(hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in state)).hexdigest())
    print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
    print(sorted(name for name in sys.modules if name in ("jax", "pydantic", "psutil", "rich")))
    model(torch.ones(4)).sum().detach().backward()
"""

COUNTS_SIGNALS = """
    got = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: got.append(number))
    step()
    open("ready", "w").close()
    while not got:
        time.sleep(0.01)
    time.sleep(1.5)
    print("got", *got)
"""


def test_the_bits_the_graphs_and_the_text_are_the_same(errdiag):
    script(errdiag, EVERYTHING)
    alone = subprocess.run([PYTHON, "train.py"], cwd=errdiag.folder, capture_output=True, text=True)
    watched = errdiag("run", "-q", "--report", "json=r.json", "--", PYTHON, "train.py")
    assert len(alone.stdout.splitlines()) == 3
    assert watched.stdout.startswith(alone.stdout)
    assert watched.stderr.partition("Traceback")[2] == alone.stderr.partition("Traceback")[2] != ""
    assert "64 steps checked" in watched.stdout


def test_an_ordinary_step_reads_nothing_from_the_device(errdiag):
    body = """
        from torch.overrides import TorchFunctionMode

        class Reads(TorchFunctionMode):
            count = 0
            def __torch_function__(self, function, types, args=(), kwargs=None):
                Reads.count += function.__name__ in ("item", "tolist", "__bool__", "cpu", "numpy")
                return function(*args, **(kwargs or {}))

        train([torch.ones(2, 4)] * 100)
        with Reads():
            train([torch.ones(2, 4)] * 100)
        print("reads", Reads.count)
    """
    process = errdiag("run", "--", PYTHON, script(errdiag, body))
    assert 0 < int(process.stdout.split()[1]) <= 12


@pytest.mark.parametrize(("seconds", "gaps"), [(0.001, {100}), (0.02, {50}), (0.1, {25}), (3, {4})])
def test_reads_are_about_a_second_apart_within_limits_in_steps(errdiag, seconds, gaps):
    body = f"""
        steps, reads = step.__self__, []
        steps._recorder.on_flush.append(lambda: reads.append(steps.count))
        start = time.monotonic()
        time.monotonic = lambda: start + steps.count * {seconds * 1.001}
        for _ in range(1000):
            step()
        print(*reads)
    """
    printed = errdiag("run", "-q", "--", PYTHON, script(errdiag, body, BARE)).stdout
    reads = list(map(int, printed.splitlines()[0].split()))
    assert reads[:4] == [1, 2, 4, 8]
    assert {b - a for a, b in itertools.pairwise(reads) if a > 400} == gaps


def test_a_batch_may_hold_tensors_that_cannot_be_read(errdiag):
    body = """
        def collate(rows):
            odd = torch.eye(3).to_sparse(), torch.nested.nested_tensor(rows)
            return *odd, torch.empty(8, device="meta"), torch.stack(rows)

        for *odd, x in DataLoader(Numbers(), 8, collate_fn=collate):
            train([x / (x[0, 0] != 24 / 64)])
    """
    report = errdiag.report("run", "--", PYTHON, script(errdiag, body), exit=1)
    assert root_of(report)["sample_indices"] == list(range(24, 32))
    assert not any("hook failed" in sentence for sentence in report["not_checked"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once_and_errdiag_waits(errdiag, number, send):
    script(errdiag, COUNTS_SIGNALS, BARE)
    process = errdiag.start("run", "--", PYTHON, "train.py", start_new_session=True)
    wait_for((errdiag.folder / "ready").exists)
    send(process.pid, number)
    output, _ = process.communicate()
    assert output.splitlines()[0] == f"got {number:d}"
    assert process.returncode == 0


def test_a_signal_gets_past_a_shell_that_dies_of_it(errdiag):
    script(errdiag, COUNTS_SIGNALS, BARE)
    process = errdiag.start("run", "--", "bash", "-c", f"{PYTHON} train.py; true")
    wait_for((errdiag.folder / "ready").exists)
    process.terminate()
    output, _ = process.communicate()
    assert output.splitlines()[0] == "got 15"
    assert "stopped by SIGTERM at step 1" in output
    assert process.returncode == 143


def test_ctrl_c_is_no_fault_of_the_job(errdiag):
    script(errdiag, "step(); open('ready', 'w').close(); time.sleep(100)", BARE)
    arguments = ("run", "--format", "json", "--", PYTHON, "train.py")
    process = errdiag.start(*arguments, start_new_session=True)
    wait_for((errdiag.folder / "ready").exists)
    os.killpg(process.pid, signal.SIGINT)
    output, _ = process.communicate()
    assert process.returncode == 130
    assert output.count('"rule"') == 1 and '"job-stopped"' in output


def test_nothing_is_left_behind_but_a_trainer_is_waited_for(errdiag):
    script(errdiag, "step(); time.sleep(5); step()", BARE)
    shell = f"setsid sleep 300 & {PYTHON} train.py &"
    report = errdiag.report("run", "--", "bash", "-c", shell, exit=0)
    assert report["checked"] == 2
    assert report["notes"] == ["errdiag ended what the command left behind: sleep."]
    assert not processes_in(errdiag.folder)


def test_the_job_goes_with_an_errdiag_that_is_killed(errdiag):
    script(errdiag, "os.setsid(); open('ready', 'w').close(); time.sleep(300)", BARE)
    process = errdiag.start("run", "--", PYTHON, "train.py")
    wait_for((errdiag.folder / "ready").exists)
    process.kill()
    process.communicate()
    wait_for(lambda: not processes_in(errdiag.folder))


def test_a_fault_of_the_watcher_leaves_the_job_running(errdiag):
    body = """
        import shutil
        step()
        time.sleep(1)
        shutil.rmtree(os.environ["ERRDIAG_ENTRY"].partition(":")[2])  # as a cleaner of /tmp does
        time.sleep(2)
        step()
        print("the end")
    """
    process = errdiag("run", "--", PYTHON, script(errdiag, body, BARE))
    assert process.stdout.startswith("the end\n")
    assert process.returncode == 2
    assert "Traceback" not in process.stderr


def test_a_hook_that_fails_is_turned_off_and_named(errdiag):
    body = """
        torch._foreach_norm = None
        train(DataLoader(Numbers(), 8))
    """
    report = errdiag.report("run", "--", PYTHON, script(errdiag, body), exit=0)
    assert any("errdiag's hook failed" in sentence for sentence in report["not_checked"])


def test_input_arguments_and_another_sitecustomize_reach_the_job(errdiag):
    errdiag.write("site/sitecustomize.py", "print('theirs')")
    script(errdiag, "step(); print(input(), sys.argv[1:])", BARE)
    shell = f'PYTHONPATH=$PYTHONPATH:site exec {PYTHON} train.py "$@"'
    command = ["bash", "-c", shell, "-", "--steps", "3", "--format", "x"]
    process = errdiag("run", *command, input="typed\n")
    assert process.stdout.startswith("theirs\ntyped ['--steps', '3', '--format', 'x']\n")


def test_a_script_that_sets_pythonpath_is_still_watched(errdiag):
    script(errdiag, "step()", BARE)
    shell = f"export PYTHONPATH=.; {PYTHON} train.py"
    assert errdiag.report("run", "--", "bash", "-c", shell, exit=0)["checked"] == 1


def test_an_environment_without_errdiag_is_watched(errdiag):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", errdiag.folder / "other"], check=True)
    script(errdiag, "step(); 1 / 0", BARE)
    report = errdiag.report("run", "--", "other/bin/python", "train.py", exit=1)
    assert (root_of(report)["exception_type"], report["checked"]) == ("ZeroDivisionError", 1)


@pytest.mark.parametrize(
    ("command", "said"),
    [(["true"], "no step or batch was seen"), (["train.py"], "python train.py")],
)
def test_a_command_that_shows_no_training_cannot_pass(errdiag, command, said):
    error = errdiag.report("run", "--", *command, exit=2)["error"]
    assert said in error["message"] + error["hint"]


def test_a_secret_among_the_arguments_is_shown_and_stored_nowhere(errdiag):
    script(errdiag, "step(); raise ValueError(sys.argv[2])", BARE)
    command = [PYTHON, "train.py", "--hub-token", "abcdef0123456789"]
    process = errdiag("run", "--dir", "records", "--", *command)
    stored = "".join(path.read_text() for path in (errdiag.folder / "records").iterdir())
    assert "ValueError" in stored
    assert command[-1] not in process.stdout + stored


def test_the_library_runs_a_command(errdiag):
    path = errdiag.folder / script(errdiag, "step(); step(); sys.exit(3)", BARE)
    report = library.run([PYTHON, path], stall=0)
    assert (report.passed, report.checked, report.details["run"]["exit_code"]) == (False, 2, 3)
