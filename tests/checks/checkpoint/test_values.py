"""--deep on values: NaN, overflow and holes, and all that looks like them in a healthy file."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from checks.checkpoint import kit

from errdiag._checks.checkpoint.deep import jobs

NARROW = [name for name in dir(ml_dtypes) if name.startswith("float8")] + ["bfloat16"]


@pytest.mark.parametrize("name", [*NARROW, "float16"])
def test_every_bit_pattern_is_counted_as_the_dtype_defines_it(tmp_path, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    path = kit.save_flax(tmp_path / "a.msgpack", {"kernel": values})
    message = kit.only_error(path, "non-finite", deep=True).message
    assert f"{np.isnan(wide).sum():,} NaN" in message
    assert ("2 infinite" in message) == np.isinf(wide).any()
    kit.assert_clean(kit.save_flax(path, {"kernel": values[np.isfinite(wide)]}))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_one_bad_value_names_its_tensor_and_needs_deep(tmp_path, dtype, value):
    weight = torch.ones(700, 1000, dtype=dtype)
    weight[-1, -1] = value
    safetensors.torch.save_file({"a.weight": weight}, path := tmp_path / "a.safetensors")
    assert kit.check(path).passed
    finding = kit.only_error(path, "non-finite", deep=True)
    assert (finding.tensor, finding.category) == ("a.weight", "tensor")


def test_a_diverged_model_is_one_finding_that_lists_its_tensors(tmp_path):
    arrays = {f"layer{n}.weight": np.full(4, np.nan, np.float32) for n in range(40)}
    path = kit.save_safetensors(tmp_path / "a.safetensors", arrays)
    finding = kit.only_error(path, "non-finite", deep=True)
    assert finding.count == 40
    assert sorted(finding.context["tensors"]) == sorted(arrays)


def causal(size):
    return np.triu(np.full((size, size), -np.inf, np.float32), 1)


@pytest.mark.parametrize(
    ("name", "array", "severity"),
    [
        ("attn.causal_mask", causal(40), None),
        ("attn.bias", causal(40), None),
        ("attn.position_bias", causal(40) + kit.weights(40, 40), None),
        ("best_val_loss", np.array(np.inf, np.float32), None),
        ("activation_post_process.min_val", np.full(300, np.inf, np.float32), None),
        ("metrics.accuracy", np.array(np.nan, np.float32), "warning"),
        ("threshold", np.array(np.inf, np.float32), "warning"),
        ("logits_bias", np.array([0, -np.inf, 0], np.float32), "warning"),
        ("logit_scale", np.array(np.inf, np.float32), "error"),
        ("score.bias", np.array([np.nan, 1], np.float32), "error"),
        ("bn.running_var", np.array([np.inf, 1], np.float32), "error"),
        ("mask_head.weight", causal(40), "error"),
        ("attn.masked_bias", np.array(-np.inf, np.float32), None),
        ("embeddings.mask_token", np.array([[1, 2, 3, 4, -np.inf]], np.float32), "error"),
        ("mask_decoder.bias", np.array([1, np.inf, 2], np.float32), "error"),
        ("score.w", np.array([[np.nan, 1], [2, 3]], np.float32), "error"),
        ("attn.mask", np.full(4, np.nan, np.float32), "error"),
        ("state.0.exp_avg_sq", np.full(4, np.inf, np.float32), "error"),
    ],
)
def test_infinities_by_design_are_told_from_overflow(tmp_path, name, array, severity):
    report = kit.check(kit.save_safetensors(tmp_path / "a.safetensors", {name: array}), deep=True)
    assert [finding.severity for finding in report.findings] == [severity] * bool(severity)


def healthy_zeros():
    random = np.random.default_rng(0)
    dense = kit.weights(96, 1536)
    padded_columns = dense.copy()
    padded_columns[:, 1400:] = padded_columns[80:] = 0
    flat = [kit.weights(n) if n % 2 else np.zeros(n, np.float32) for n in range(3000, 3040)]
    return {
        "embed.weight": dense * (np.arange(96) < 60)[:, None],
        "lora_B.weight": np.zeros((512, 8), np.float32),
        "state.0.exp_avg": dense * (random.random((96, 1)) < 0.3),
        "opt_state.mu.kernel": dense
        * (random.random((96, 1)) < 0.5)
        * (random.random(1536) < 0.97),
        "pruned.weight": dense * (random.random(dense.shape) < 0.001),
        "padded.weight": padded_columns,
        "cholesky.weight": np.tril(dense),
        "upper.weight": np.triu(dense, 1100),
        "blocks.weight": np.kron(np.eye(3, dtype=np.float32), kit.weights(8, 1200)),
        "block_sparse.weight": dense
        * np.kron(random.random((12, 12)) < 0.2, np.ones((8, 128), "f4")),
        "embed_positions.weight": np.vstack(
            [np.repeat(np.float32([0, 1]), 1024), kit.weights(9, 2048)]
        ),
        "word_embeddings.weight": kit.weights(9, 1024) * (np.arange(9) != 1)[:, None],
        "identity.weight": np.eye(40, 1536, dtype=np.float32),
        "tril": np.tril(np.ones((64, 1536), np.float32)),
        "flat_param": np.concatenate(flat),
        "token_ids": np.pad(random.integers(1, 5000, (6, 100)), ((0, 0), (0, 900))),
    }


@pytest.mark.parametrize("name", healthy_zeros())
def test_healthy_zeros_pass_wherever_the_pages_fall(tmp_path, name):
    arrays = {"a.weight": kit.weights(16, 64), name: healthy_zeros()[name], "z": kit.weights(9)}
    for shift in range(0, 4096, 8):
        if shift % 256 == 0 or meets_pages(tmp_path, arrays, name, shift):
            path = save_shifted(tmp_path, arrays, shift)
            assert kit.check(path, deep=True, workers=1).passed, shift


def save_shifted(folder, arrays, shift):
    return kit.save_safetensors(folder / "a.safetensors", arrays, metadata={"pad": "x" * shift})


def meets_pages(folder, arrays, name, shift, starts={}):  # noqa: B006 - a cache
    """The worst case: the tensor's own round offsets are those of the file."""
    if name not in starts:
        starts[name] = kit.offset_of(save_shifted(folder, arrays, 0), arrays[name][:])
    return (starts[name] + shift) % 1024 == 0


@pytest.mark.parametrize(
    "dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8]
)
@pytest.mark.parametrize("shape", [(200, 330), (66000,), (40, 30, 7, 7)])
@pytest.mark.parametrize(("start", "length"), [(8192, 4096), (12288, 1 << 30)])
def test_a_zeroed_page_or_tail_is_found(tmp_path, dtype, shape, start, length):
    path = kit.save_flax(tmp_path / "a.msgpack", {"w": (kit.weights(*shape) * 2000).astype(dtype)})
    kit.patch(path, start, bytes(min(length, path.stat().st_size - start)))
    assert kit.check(path).passed
    finding = kit.only_error(path, "zeroed-range", deep=True)
    assert finding.tensor == "w"
    assert f"at offset {start:,}" in finding.message


def test_a_hole_need_not_be_aligned_to_be_found_in_a_matrix(tmp_path):
    path = kit.save_safetensors(tmp_path / "a.safetensors")
    kit.patch(path, 20_001, bytes(5000))
    assert kit.only_error(path, "zeroed-range", deep=True).tensor == "fc.weight"


@pytest.mark.parametrize("workers", [1, 3])
def test_a_hole_across_tensors_and_tasks_is_one_finding(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(jobs, "TASK_BYTES", 4096)
    monkeypatch.setattr("errdiag._checks.checkpoint.deep.schedule.TASK_BYTES", 4096)
    path = kit.save_safetensors(tmp_path / "a.safetensors")
    kit.patch(path, 8192, bytes(16384))
    message = kit.only_error(path, "zeroed-range", deep=True, workers=workers).message
    assert "16,384 zero bytes at offset 8,192, from embed.weight to fc.weight" in message


def test_a_hole_is_found_among_the_zero_rows_of_an_optimizer(tmp_path):
    moments = kit.weights(4000, 300) * (np.arange(4000) % 20 < 12)[:, None]
    path = kit.save_safetensors(tmp_path / "a.safetensors", {"exp_avg": moments})
    kit.assert_clean(path)
    kit.patch(path, (kit.offset_of(path, moments[3005]) // 4096 + 1) * 4096, bytes(4096))
    kit.only_error(path, "zeroed-range", deep=True)


def test_zeros_under_a_matching_crc_were_written(tmp_path):
    weight = kit.weights(200, 330)
    weight.reshape(-1)[5000:9000] = 0
    kit.assert_clean(kit.save_torch(tmp_path / "a.pt", kit.tensors_of({"w": weight})))


def test_a_zeroed_tail_that_starts_among_healthy_zeros(tmp_path):
    arrays = {"embed.weight": healthy_zeros()["embed.weight"], "q_proj.weight": kit.weights(8, 8)}
    path = kit.save_safetensors(tmp_path / "a.safetensors", arrays)
    kit.patch(path, path.stat().st_size - 10_000, bytes(10_000))
    kit.only_error(path, "zeroed-range", deep=True)


def test_a_hole_that_falls_between_rows(tmp_path):
    arrays = {"embed.weight": kit.weights(300, 32)}
    shift = -kit.offset_of(save_shifted(tmp_path, arrays, 0), arrays["embed.weight"]) % 128
    kit.patch(path := save_shifted(tmp_path, arrays, shift), 8192, bytes(4096))
    kit.only_error(path, "zeroed-range", deep=True)
