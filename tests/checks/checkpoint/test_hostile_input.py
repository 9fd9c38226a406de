import ast
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from checks.checkpoint import kit

from errdiag import errors


def test_mutated_files_end_in_a_finding_or_a_refusal(tmp_path):
    arrays = {"a.weight": kit.weights(3, 4), "b": kit.weights(2, dtype="f2")}
    tree = {**kit.tensors_of(arrays), "p": [torch.nn.Parameter(torch.ones(4)[::2])], "step": 1}
    kit.save_safetensors(tmp_path / "a.safetensors", arrays)
    kit.save_torch(tmp_path / "zip.pt", tree)
    kit.save_torch(tmp_path / "legacy.pt", tree, _use_new_zipfile_serialization=False)
    kit.save_flax(tmp_path / "a.msgpack", {"params": arrays, "step": [1, 2.0]})
    kit.save_dcp(tmp_path / "dcp", tree)
    kit.save_orbax(tmp_path / "orbax", arrays, use_ocdbt=False, use_zarr3=True)
    command = [sys.executable, Path(__file__).with_name("fuzz_parsers.py"), tmp_path, "4000"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert ast.literal_eval(process.stdout)["failed"] > 2000


def torch_file(folder, data):
    with zipfile.ZipFile(folder / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x04" + data + b".")
        archive.writestr("a/version", "3\n")
    return folder / "a.pt"


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"Nr\xff\xff\xff\xff", id="a memo slot of four billion"),
        pytest.param(b"}N" + b"2\x86" * 150 + b"Ns", id="a key of 2**150 leaves"),
        pytest.param(b"N" + b"2\x86" * 150, id="a value of 2**150 leaves"),
        pytest.param(b"}N" + b"\x85" * 200_000 + b"Ns", id="a key nested 200,000 deep"),
    ],
)
def test_pickles_that_would_exhaust_pythons_unpickler_are_read_at_once(tmp_path, data):
    kit.assert_clean(torch_file(tmp_path, data))


def test_a_length_that_the_file_does_not_have_is_damage(tmp_path):
    kit.only_error(torch_file(tmp_path, b"\x8e" + (1 << 60).to_bytes(8, "little")), "truncated")
    (path := tmp_path / "a.msgpack").write_bytes(b"\x81\xa1a\xdd\xff\xff\xff\xff")
    kit.only_error(path, "truncated")
    (path := tmp_path / "a.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    assert "allows 100,000,000" in kit.only_error(path, "corrupt").message


def sparse_file(path, size):
    with open(path, "wb") as file:
        file.write(pickle.PROTO)
        file.truncate(size)


def nested_safetensors(path):
    path.write_bytes((200_000).to_bytes(8, "little") + b"[" * 200_000)


@pytest.mark.parametrize(
    ("name", "write", "limit"),
    [
        ("a.safetensors", nested_safetensors, "200 levels"),
        ("a.msgpack", lambda path: path.write_bytes(b"\x81\xa1a" * 100_000), "200 levels"),
        ("a.pt", lambda path: torch_file(path.parent, b"N" + b"\x85" * 200_000), "200 levels"),
        (
            "model.safetensors.index.json",
            lambda path: sparse_file(path, 1 << 27),
            "100,000,000 bytes",
        ),
        ("a.pt", lambda path: torch_file(path.parent, b"(" * 5_000_000), "1,000,000 values"),
        (".metadata", lambda path: sparse_file(path, 1 << 31), "2,000,000,000 bytes"),
    ],
)
def test_what_is_past_a_limit_is_refused_by_name(tmp_path, name, write, limit):
    write(tmp_path / name)
    with pytest.raises(errors.InvalidArgumentError, match=limit) as raised:
        kit.check(tmp_path)
    assert name in raised.value.message


def test_a_refusal_keeps_the_other_findings(errdiag, tmp_path):
    nested_safetensors(tmp_path / "a.safetensors")
    kit.cut(kit.save_torch(tmp_path / "b.pt"))
    report = errdiag.report("check-ckpt", ".", exit=2)
    assert [finding["rule"] for finding in report["findings"]] == ["truncated"]


def test_brackets_inside_strings_are_not_nesting(tmp_path):
    metadata = {"a": '\\"[' * 1000, "b": "", "c": "{" * 1000 + "\\"}
    kit.assert_clean(kit.save_safetensors(tmp_path / "a.safetensors", metadata=metadata))
