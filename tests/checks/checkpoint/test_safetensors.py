import json

import pytest
import safetensors
from checks.checkpoint import kit

ENTRY = '"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}'


def entry(dtype="F32", shape=(2,), offsets=(0, 8), name="w"):
    return json.dumps({name: {"dtype": dtype, "shape": shape, "data_offsets": offsets}})[1:-1]


@pytest.mark.parametrize(
    ("header", "size"),
    [
        ("{}", 0),
        (f" \n{{{ENTRY}}}\t ", 8),
        (f"{{{ENTRY},{ENTRY}}}", 8),
        (f'{{"__metadata__":null,{ENTRY}}}', 8),
        (f'{{"__metadata__":{{"a":1}},{ENTRY}}}', 8),
        (f'{{{ENTRY[:-1]},"more":[1]}}}}', 8),
        (f"\ufeff{{{ENTRY}}}", 8),
        (f"{{{ENTRY}}}\0\0", 8),
        (f"{{{ENTRY}}}", 7),
        (f"{{{ENTRY}}}", 9),
        ("[]", 0),
        ('{"w":3}', 0),
        (f"{{{entry(shape=(), offsets=(0, 4))}}}", 4),
        (f"{{{entry(shape=(0, 3), offsets=(0, 0))}}}", 0),
        (f"{{{entry(shape=(3,))}}}", 8),
        (f"{{{entry(shape=(-2,))}}}", 8),
        (f"{{{entry(shape=(2.0,))}}}", 8),
        (f"{{{entry(shape=(True, 2))}}}", 8),
        (f"{{{entry('F128')}}}", 8),
        (f"{{{entry('F4', (16,))}}}", 8),
        (f"{{{entry('F4', (3,), (0, 2))}}}", 2),
        (f"{{{entry('F6_E2M3', (4,), (0, 3))}}}", 3),
        (f"{{{entry(offsets=(4, 12))}}}", 12),
        (f"{{{entry(offsets=(8, 16), name='b')},{ENTRY}}}", 16),
        (f"{{{entry(offsets=(4, 12), name='b')},{ENTRY}}}", 12),
    ],
)
def test_a_header_passes_exactly_if_the_library_accepts_it(tmp_path, header, size):
    data = len(header.encode()).to_bytes(8, "little") + header.encode() + b"\1" * size
    (path := tmp_path / "x.safetensors").write_bytes(data)
    try:
        safetensors.deserialize(data)
    except safetensors.SafetensorError:
        assert {finding.category for finding in kit.check(path).findings} == {"serialization"}
    else:
        kit.assert_clean(path)


def test_a_healthy_file_gets_a_summary_and_says_what_was_not_checked(tmp_path):
    report = kit.check(path := kit.save_safetensors(tmp_path / "x.safetensors"))
    summary = kit.details(report)
    assert (summary["formats"], summary["shards"], summary["tensors"]) == (["safetensors"], 1, 3)
    assert (summary["elements"], summary["bytes"]) == (9890, path.stat().st_size)
    assert "--deep" in report.not_checked[0]
    assert "bit rot" in report.not_checked[1]


def test_a_cut_file_says_by_how_much_and_in_which_tensor(tmp_path):
    kit.cut(path := kit.save_safetensors(tmp_path / "x.safetensors"), 1234)
    finding = kit.only_error(path, "truncated")
    assert "cut short by 1,234 bytes" in finding.message
    assert (finding.path, finding.tensor) == (str(path), "fc.weight")


@pytest.mark.parametrize("name", ["a.safetensors", "pytorch_model.bin", "a.pt", "a.msgpack"])
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (kit.LFS_POINTER.encode(), "Git LFS pointer, not the 5.0 MiB file"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "HTML page, titled 'Sign in'"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "AccessDenied"),
        (b"Invalid username or password.", "is text: 'Invalid username or password.'"),
        (bytes(5000), "only zeros"),
        (b"", "is empty"),
    ],
)
def test_it_says_what_the_bytes_really_are(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    [finding] = kit.check(tmp_path).findings
    assert (finding.severity, finding.category) == ("error", "serialization")
    assert said in finding.message


def test_another_format_under_the_name_is_an_error(tmp_path):
    path = kit.save_torch(tmp_path / "x.safetensors")
    assert "zip archive" in kit.only_error(path, "wrong-content").message
    path = kit.save_safetensors(tmp_path / "pytorch_model.bin")
    assert "is safetensors" in kit.only_error(path, "wrong-content").message


@pytest.mark.parametrize("save", [kit.save_safetensors, kit.save_torch, kit.save_flax])
def test_a_format_is_known_by_its_content(tmp_path, save):
    path = save(tmp_path / "weights")
    assert kit.listed(tmp_path)["fc.weight"] == ("float32", (90, 70))
    kit.cut(path, 2000)
    kit.only_error(tmp_path, "truncated")
