"""What every command shares: flags, help, report files and the gate."""

import json
import subprocess
import sys

import pytest
from checks.checkpoint import kit
from command import ROOT, valid
from junitparser import JUnitXml
from made_reports import finding, report

from errdiag import __version__, _cli
from errdiag._cli import output
from errdiag._cli.output import Output
from errdiag._core.rules import RULES
from errdiag._render import FORMATS, render

COMMANDS = ["scan", "check-ckpt", "logs", "merge", "show", "explain"]
CHECKS = COMMANDS[:4]
DATASET = """
    class Images:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            if index in {bad}:
                raise OSError(f"cannot read image {{index}}")
            return index

    dataset = Images()
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, and gives its exit code and its two outputs."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return (_cli.run(list(arguments)) or 0, *capsys.readouterr())

    return run


def test_version(run):
    assert run("--version") == (0, f"errdiag {__version__}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, run):
    code, printed, _ = run(command, "--help")
    assert code == 0
    assert f"errdiag {command}" in printed.partition("Example")[2]


def test_explain_lists_every_rule_and_gives_each_ones_hint(run):
    assert set(RULES) <= set(run("explain")[1].split())
    for rule in RULES.values():
        code, printed, _ = run("explain", rule.id.upper().replace("-", "_"))
        assert code == 0
        assert " ".join(rule.hint.split()) in " ".join(printed.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "errdiag --help"),
        (["sacn"], "sacn"),
        (["explain", "schema-drif"], "Did you mean schema-drift?"),
        (["scan"], "TARGET"),
        (["scan", "x.py", "--workers", "two"], "--workers"),
        (["scan", "x.py", "--format", "jsno"], "Did you mean json?"),
        (["scan", "x.py", "--report", "r.json"], "--report json=report.json"),
        (["scan", "x.py", "--report", "json=-"], "--format json"),
        (["scan", "x.py", "--report", "json=r", "--report", "junit=./r"], "would overwrite"),
        (["scan", "x.py", "--config", "absent.yaml"], "cannot read the config file absent.yaml"),
        (["scan", "x.py", "--max-failures", "a few"], "max_failures cannot be 'a few'"),
        (["scan", "x.py", "--fail-on", "never"], "error or warning"),
        (["scan", "x.py", "--ignore", "crsh"], "Did you mean crash?"),
        (["scan", "x.py", "--baseline", "absent.json"], "cannot read the baseline absent.json"),
    ],
)
def test_a_bad_flag_is_exit_2_with_one_message(arguments, words, run):
    code, printed, complaint = run(*arguments)
    assert (code, printed) == (2, "")
    assert [line.split()[0] for line in complaint.splitlines()] == ["error:", "hint:"]
    assert words in complaint


@pytest.mark.parametrize("command", CHECKS)
@pytest.mark.parametrize("mistake", ["--no-such-flag", "--report=json=absent/r.json"])
def test_a_refusal_replaces_an_earlier_pass_in_every_output(command, mistake, run, tmp_path):
    (tmp_path / "r.xml").write_text(render(report(), "junit"))
    code, printed, _ = run(command, "x", mistake, "--format=json", "--report", "junit=r.xml")
    assert code == 2
    assert mistake.split("=")[-1] in valid(json.loads(printed))["error"]["message"]
    assert JUnitXml.fromfile(str(tmp_path / "r.xml")).errors == 1


def test_an_unwritable_report_is_refused_before_the_users_code_runs(errdiag, run):
    errdiag.write("dataset.py", "open('started', 'w').close()\ndataset = [1]")
    assert run("scan", "dataset.py", "--report", "json=absent/r.json")[0] == 2
    assert not (errdiag.folder / "started").exists()


def test_a_report_never_overwrites_what_is_checked(run):
    code, _, said = run("scan", "data.py:train", "--report", "json=data.py")
    assert code == 2
    assert "would overwrite an input" in said


def test_a_bug_in_a_renderer_is_exit_2_and_no_finding(monkeypatch, capsys):
    monkeypatch.setattr(output, "render", lambda *_: 1 / 0)
    result = report(finding())
    Output("sarif").deliver(result)
    assert result.exit_code == 2
    assert "a bug in errdiag: ZeroDivisionError" in capsys.readouterr().err


def test_a_team_adopts_the_gate_and_it_catches_the_next_bad_sample(errdiag):
    errdiag.write("dataset.py", DATASET.format(bad={3, 17}))
    files = [f"--report={name}=first.{name}" for name in FORMATS]
    first = errdiag.report("scan", "dataset.py", *files, exit=1)
    assert json.loads((errdiag.folder / "first.json").read_text()) == first
    for name in FORMATS:
        assert "cannot read image 3" in (errdiag.folder / f"first.{name}").read_text()

    errdiag.write("errdiag.yaml", "gate:\n  baseline: first.json\n")
    errdiag.write("dataset.py", "    # a line that moves the rest" + DATASET.format(bad={3, 17}))
    [known] = errdiag.report("scan", "dataset.py", exit=0)["findings"]
    assert "baseline" in known["tolerated"]

    errdiag.write("dataset.py", DATASET.format(bad={3, 60}))
    assert "60 did not fail there" in errdiag.report("scan", "dataset.py", exit=1)["notes"][-1]

    errdiag.write("dataset.py", DATASET.format(bad={3, 17, 60}))
    assert "grew from 2 to 3" in errdiag.report("scan", "dataset.py", exit=1)["notes"][-1]
    errdiag.report("scan", "dataset.py", "--max-failures", "3%", exit=0)


def test_the_config_files_allowance_is_for_scans_and_the_flag_for_every_command(errdiag):
    kit.save_safetensors(errdiag.folder / "ckpt/a/model.safetensors")
    kit.cut(kit.save_safetensors(errdiag.folder / "ckpt/b/model.safetensors"))
    errdiag.write("errdiag.yaml", "gate:\n  max_failures: 90%\n")
    for check in [("check-ckpt", "ckpt"), ("logs", str(ROOT / "sample_logs/nan-loss.log"))]:
        errdiag.report(*check, exit=1)
        errdiag.report(*check, "--max-failures", "0", exit=1)
        [finding] = errdiag.report(*check, "--max-failures", "1", exit=0)["findings"]
        assert finding["tolerated"].startswith("within --max-failures 1")


def test_no_tolerance_passes_a_stream_that_died(errdiag):
    errdiag.write("dataset.py", "dataset = (1 // (3 - index) for index in range(10))")
    tolerances = ["--max-failures=100%", "--ignore=exception,stream-ended"]
    assert errdiag.report("scan", "dataset.py", *tolerances, exit=1)["complete"] is False


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import errdiag", "rich typer"),
        ("from errdiag import ErrorHandlingConfig, ExceptionSummary, get_loc", "rich typer"),
        ("import errdiag._cli.parser", "rich.console"),
        ("import errdiag._cli.run_command, errdiag._checks.run.engine", "rich typer psutil"),
    ],
)
def test_importing_loads_nothing_heavy(statement, unwanted):
    script = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"torch", "jax", "numpy", "fsspec", "pydantic", "yaml", *unwanted.split()}
    assert heavy & set(loaded) == set()
