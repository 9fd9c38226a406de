"""Full disks, closed pipes, old locales, terminals and CI runners."""

import contextlib
import fcntl
import json
import os
import pty
import re
import resource
import struct
import termios
import time

import pytest
from made_reports import workflow_commands

BAD_TEXT = "caf\xe9 \u753b\u50cf [/x]\n::error::a ##[error]b"
DATASET = f"""
    import os, sys, time

    class Samples:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            time.sleep(float(os.environ.get("PAUSE", 0)))
            if index == 3:
                print({BAD_TEXT!a}.encode("ascii", "ignore").decode(), file=sys.stderr)
                raise ValueError({BAD_TEXT!a})
            return index

    dataset = Samples()
"""
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")


@pytest.fixture(autouse=True)
def dataset(errdiag):
    errdiag.write("dataset.py", DATASET)


@needs_full_device
@pytest.mark.parametrize("arguments", ["--help", "--version", "explain", "scan dataset.py"])
def test_a_full_disk_under_standard_output_is_exit_2(arguments, errdiag):
    with open("/dev/full", "w") as full:
        process = errdiag(*arguments.split(), stdout=full)
    assert process.returncode == 2
    assert process.stderr.startswith("error: cannot write to standard output: No space left")
    assert len(process.stderr.splitlines()) == 2


@needs_full_device
def test_a_file_written_before_the_disk_filled_does_not_claim_a_pass(errdiag):
    reports = ["--report=json=r.json", "--report=junit=/dev/full"]
    printed = errdiag.report("scan", "dataset.py", "--limit=2", *reports, exit=2)
    assert "No space left" in printed["error"]["message"]
    assert json.loads((errdiag.folder / "r.json").read_text()) == printed


def test_a_report_that_does_not_fit_leaves_the_old_one_whole(errdiag):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    old = errdiag.write("r.json", errdiag("scan", "dataset.py", "--format=json").stdout).read_text()
    environment = {"PYTHONDONTWRITEBYTECODE": "1"}
    errdiag.write("job.log", "step 1 loss 0.5\n")
    process = errdiag(
        "logs", "job.log", "--report=json=r.json", preexec_fn=limit_files, env=environment
    )
    assert process.returncode == 2
    assert "cannot write the report r.json" in process.stderr
    assert (errdiag.folder / "r.json").read_text() == old
    assert sorted(os.listdir(errdiag.folder)) == ["dataset.py", "job.log", "r.json"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--help", 0),
        ("scan dataset.py --limit=2", 0),
        ("scan dataset.py --format=json --log-full-exception", 1),
        ("scan absent.py", 2),
    ],
)
def test_a_closed_pipe_leaves_the_exit_code_alone(arguments, code, errdiag):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert errdiag(*arguments.split(), stdout=pipe, stderr=pipe).returncode == code


def test_it_runs_with_no_standard_streams_at_all(errdiag):
    arguments = ["scan", "dataset.py", "--report=json=r.json"]
    assert errdiag(*arguments, preexec_fn=lambda: os.closerange(0, 3)).returncode == 1
    assert json.loads((errdiag.folder / "r.json").read_text())["findings"][0]["indices"] == [3]


def test_a_non_blocking_pipe_that_is_full_loses_nothing(errdiag):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b" " * 4096)
    process = errdiag.start("--version", stdout=writer, stderr=writer)
    os.close(writer)
    time.sleep(0.5)  # most likely it is waiting by now; if not, the test only proves less
    with open(reader) as pipe:
        assert pipe.read().split()[0] == "errdiag"
    assert process.wait() == 0


def test_an_ascii_locale_spells_out_the_table_and_keeps_files_in_utf_8(errdiag):
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "COLUMNS": "0"}
    process = errdiag("scan", "dataset.py", "--report=markdown=r.md", env=locale)
    assert process.returncode == 1
    assert r"caf\xe9 \u753b\u50cf [/x]" in process.stdout
    assert "caf\xe9 \u753b\u50cf" in (errdiag.folder / "r.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "source",
    [DATASET, f"raise ValueError({BAD_TEXT!a})", DATASET.replace("raise V", "os._exit(1); V")],
    ids=["fails", "does not load", "crashes"],
)
def test_the_users_text_gives_no_order_to_a_ci_runner(source, errdiag):
    errdiag.write("dataset.py", source)
    process = errdiag("scan", "dataset.py", "--log-full-exception")
    assert "error::a" in process.stdout + process.stderr
    assert workflow_commands(process.stdout + process.stderr) == []


def on_a_terminal(errdiag, columns, **environment):
    """All that a slow scan draws on a terminal of that width."""
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = {**os.environ, "TERM": "xterm", "PAUSE": "0.03", **environment}
    options = {"stdout": terminal, "stderr": terminal, "env": environment}
    process = errdiag.start("scan", "dataset.py", "--workers=1", **options)
    os.close(terminal)
    drawn = b""
    with open(controller, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while block := screen.read(65536):
            drawn += block
    assert process.wait() == 1, drawn[-2000:]
    return drawn.decode()


@pytest.mark.parametrize(("columns", "no_colour"), [(80, ""), (30, "1")])
def test_a_terminal_gets_a_live_table_that_fits_and_colour_unless_refused(
    columns, no_colour, errdiag
):
    drawn = on_a_terminal(errdiag, columns, **({"NO_COLOR": no_colour} if no_colour else {}))
    assert bool(re.search(r"\x1b\[(\d+;)*[349]\d(;\d+)*m", drawn)) is not bool(no_colour)
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l") >= 0  # the cursor is back
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", drawn).splitlines()
    assert any("of 30 samples" in line for line in lines)
    assert [line for line in lines if len(line) > columns and "reproduce" not in line] == []


def test_a_dumb_terminal_gets_no_escape_codes(errdiag):
    drawn = on_a_terminal(errdiag, 80, TERM="dumb")
    assert "FAILED" in drawn
    assert "\x1b" not in drawn
