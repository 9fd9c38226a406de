"""An output replaces only an empty file or one of its own kind, and never an input."""

import json
import os

import pytest
from checks.checkpoint import kit
from made_reports import AWKWARD, finding, interrupted, refused, report, saying
from scan_kit import map_source, wait_until

from errdiag import _cli
from errdiag._render import FORMATS, is_report, render

REPORTS = [report(), report(finding()), refused(), interrupted(finding()), saying(AWKWARD)]


@pytest.fixture
def refuses(errdiag, monkeypatch, capsys):
    """Holds a command to exit 2, with every file in the folder left as it was."""
    monkeypatch.chdir(errdiag.folder)
    errdiag.write("data.py", map_source("assert index != 3"))
    errdiag.write("job.log", "step 1 loss 0.5\n")

    def files():
        return {path: path.read_bytes() for path in errdiag.folder.rglob("*.*") if path.is_file()}

    def refuses(command, words="would overwrite"):
        before = files()
        assert _cli.run(command.split()) == 2
        assert words in " ".join(capsys.readouterr().err.split())
        assert {path: data for path, data in files().items() if path in before} == before

    return refuses


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_knows_its_own_reports_and_no_others(name, tmp_path):
    path = tmp_path / "earlier"
    for made in REPORTS:
        path.write_text(render(made, name), encoding="utf-8")
        assert is_report(path, name)
        assert not any(is_report(path, other) for other in {"json", "sarif", "junit"} - {name})
    for text in ['{"lr": 0.1}', "# Notes on errdiag\n", "<testsuites/>", "step 1 loss 0.5\n"]:
        path.write_text(text)
        assert not is_report(path, name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_report_does_not_replace_weights(name, refuses, errdiag):
    kit.save_safetensors(errdiag.folder / "ck/model.safetensors")
    refuses(f"check-ckpt ck --report {name}=ck/model.safetensors")
    refuses(f"logs job.log --report {name}=ck/model.safetensors", "a file of another kind")


def test_an_empty_file_is_replaced_unless_it_is_being_checked(refuses, errdiag):
    errdiag.write("ck/model.safetensors", "")
    refuses("check-ckpt ck --report json=ck/model.safetensors")
    errdiag.write("r.json", "")
    printed = errdiag.report("logs", "job.log", "--report=json=r.json", exit=0)
    assert json.loads((errdiag.folder / "r.json").read_text()) == printed


def test_a_report_does_not_replace_an_input_of_its_own_kind(refuses, errdiag):
    errdiag.write("old.json", render(report(), "json"))
    os.link("old.json", "hard.json")
    os.symlink("old.json", "soft.json")
    for output in ("old.json", "./old.json", "hard.json", "soft.json"):
        refuses(f"scan data.py --baseline old.json --report json={output}")
    refuses("merge old.json --report json=old.json")
    refuses("scan data.py --baseline=old.json --report json=old.json --wokers 2", "--wokers")
    errdiag.write("errdiag.yaml", "gate: {baseline: old.json}\n")
    refuses("scan data.py --report json=old.json")
    errdiag.write("errdiag.yaml", "gate:\n  baseline: old.json\n  typo: 1\n")
    refuses("scan data.py --report json=old.json")


@pytest.mark.parametrize(
    "flags",
    [
        "--bad-indices job.log",
        "--bad-indices data.py",
        "--bad-indices errdiag.yaml",
        "--bad-indices new --resume new",
        "--bad-indices new --report json=new",
        "--resume new --report json=new",
    ],
)
def test_no_other_output_replaces_a_file_either(flags, refuses):
    refuses(f"scan data.py {flags}")


def test_a_split_that_the_dataset_reads_is_no_index_list(refuses, errdiag):
    errdiag.write("split.txt", "1\n4\n9\n")
    errdiag.write("data.py", "dataset = [int(line) for line in open('split.txt')]")
    refuses("scan data.py --bad-indices split.txt")


def test_a_killed_run_leaves_no_earlier_pass(errdiag):
    body = "while os.path.exists('hold'): open('held', 'w').close(); time.sleep(0.02)"
    errdiag.write("data.py", map_source(body))
    command = ["scan", "data.py", "--report=json=r.json", "--report=junit=r.xml"]
    errdiag.report(*command, exit=0)
    errdiag.write("hold", "")
    with errdiag.start(*command) as process:
        wait_until((errdiag.folder / "held").exists)
        process.kill()
    left = json.loads((errdiag.folder / "r.json").read_text())
    assert (left["passed"], left["complete"]) == (False, False)
    assert 'errors="1"' in (errdiag.folder / "r.xml").read_text()
