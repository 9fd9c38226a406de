import json
import os
from pathlib import Path

import pytest
from scan_kit import scan, write

import errdiag as library
from errdiag.errors import ConfigError

ROWS = """
class Rows:
    def __init__(self, size=3): self.size = size
    def __len__(self): return self.size
    def __getitem__(self, index): return index
"""


@pytest.mark.parametrize(
    ("rest", "name", "length"),
    [
        ("other = Rows(5)\ndataset = Rows(4)\ndef get_dataset(): return Rows(6)", "dataset", 4),
        ("other = Rows(5)\ndef load_data(size=6): return Rows(size)", "load_data", 6),
        ("def get_dataset(path): ...\ncorpus = Rows(5)", "corpus", 5),
        ("names = ['a', 'b']\nLOOKUP = {0: 1}\ncorpus = alias = Rows(5)", "corpus", 5),
        ("CLASSES = ['cat', 'dog']", "Rows", 3),
        (
            "from typing import List, Optional\nimport os as dataset\nfrom os import environ",
            "Rows",
            3,
        ),
        ("if __name__ == '__main__': dataset = Rows(9)", "Rows", 3),
        (
            "import argparse\nargparse.ArgumentParser().parse_args()\ndataset = Rows(2)",
            "dataset",
            2,
        ),
    ],
)
def test_the_dataset_is_found(rest, name, length):
    report = scan(ROWS + rest)
    assert (report.targets, report.checked) == ([f"data.py:{name}"], length)


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (ROWS + "train, val = Rows(), Rows()", "", "several candidates: train, val"),
        (ROWS + "paths = ['a.jpg']", "", "several candidates: paths, Rows"),
        ("x = 1", "", "has no dataset"),
        ("train_set = [1]", ":trainset", "Did you mean train_set"),
        ("dataset = None", "", "is None, not a dataset"),
        ("dataset = 'text'", "", "is of type str, not a dataset"),
        ("dataset = []", "", "nothing was checked"),
        ("dataset = {'train': [1]}", "", "data.py:dataset.train"),
        ("def get_dataset(split): return [1]", "", "--arg split=VALUE"),
        (ROWS + "def get_dataset(): return Rows(), Rows()", "", "data.py:get_dataset.0"),
        ("import numpy as np\ndataset = np.ones((9, 2)), np.ones(9)", "", "2 datasets or arrays"),
        ("import pandas\ndataset = pandas.DataFrame({'a': [1]})", "", "selects a column"),
        ("import sys\nsys.exit()", "", "called sys.exit(None) at data.py:2"),
        ("import os\nos._exit(0)", "", "exited with status 0"),
        ("import ctypes\nctypes.string_at(0)", "", "SIGSEGV"),
        ("def broken(:", "", "SyntaxError"),
        ("import no_such_module", "", "No module named 'no_such_module'"),
    ],
)
def test_a_target_that_cannot_be_scanned_is_refused(source, target, words):
    with pytest.raises(ConfigError) as refusal:
        library.scan(write(source) + target)
    assert words in f"{refusal.value.message} {refusal.value.hint}"


@pytest.mark.parametrize("target", ["absent.py", "absent", "json.absent", ".", "rows.csv", [1, 2]])
def test_a_target_that_is_no_code_is_refused(target):
    write("a,b", "rows.csv")
    with pytest.raises(ConfigError) as refusal:
        library.scan(target)
    assert ".py" in refusal.value.hint


def test_an_empty_stream_is_no_pass():
    assert scan("dataset = iter([])").exit_code == 2


def test_a_failed_import_shows_the_users_traceback_and_none_of_ours(errdiag):
    write("def read():\n    raise KeyError('DATA_ROOT')", "helper.py")
    write("import helper\nhelper.read()")
    process = errdiag("scan", "data.py")
    assert (process.returncode, process.stdout) == (2, "")
    files = [line.split('"')[1] for line in process.stderr.splitlines() if "File " in line]
    assert [os.path.basename(file) for file in files] == ["data.py", "helper.py"]
    assert "error: data.py does not load: KeyError: 'DATA_ROOT'" in process.stderr


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("target", ["src/corpus/text/data.py", "corpus.text.data:rows"])
def test_relative_imports_work_by_path_and_by_module(target, has_init, monkeypatch):
    write("SIZE = 7", "src/corpus/sizes.py")
    write("from ..sizes import SIZE\nrows = list(range(SIZE))", "src/corpus/text/data.py")
    for package in ("src/corpus", "src/corpus/text") if has_init else ():
        write("", f"{package}/__init__.py")
    monkeypatch.syspath_prepend("src")
    assert library.scan(target).checked == 7


def test_files_named_like_standard_modules_shadow_nothing_of_ours():
    write("raise SystemExit('shadowed')", "socket.py")
    assert library.scan(write("import json\ndataset = [json.dumps(1)]", "json.py")).passed


@pytest.mark.parametrize(
    "name", ["run.splits.train", "make.train", "pair.1", "pair[1]", "Run.load"]
)
def test_a_name_may_lead_through_attributes_keys_and_a_factory(name):
    write("""
        class Run:
            splits = {"train": [1, 2, 3]}
            @staticmethod
            def load(): return [1, 2, 3]
        run = Run()
        def make(): return run.splits
        def pair(): return [0], [1, 2, 3]
    """)
    assert library.scan(f"data.py:{name}").checked == 3


def test_arguments_take_the_type_of_the_annotation_or_default(errdiag):
    write("""
        import json, pathlib
        def get_dataset(code: str, root: pathlib.Path, size: int | None, rate=0.5, on=True, **rest):
            json.dump([code, type(root).__name__, size, rate, on, rest], open("given", "w"))
            return [1]
    """)
    pairs = ["code=007", "root=a", "size=none", "rate=1e-3", "on=no", "n=3", "s=a=b", "l=[1]"]
    errdiag.report("scan", "data.py", *(f"--arg={pair}" for pair in pairs), exit=0)
    rest = {"n": 3, "s": "a=b", "l": [1]}
    assert json.loads(Path("given").read_text()) == ["007", "PosixPath", None, 0.001, False, rest]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("dataset = [1]", "already built"),
        ("def get_dataset(): return [1]", "no argument 'size'"),
        ("def get_dataset(size: int): return [1]", "size=big is no int"),
    ],
)
def test_an_argument_is_never_dropped_silently(source, words):
    with pytest.raises(ConfigError, match=words):
        scan(source, args={"size": "big"})


def test_paths_stay_relative_when_the_dataset_changes_directory():
    report = scan("import os\nos.chdir('/')\ndataset = map(lambda n: 1 / n, [1, 0, 1])")
    assert str(report.findings[0].locations[0]) == "data.py:3"
