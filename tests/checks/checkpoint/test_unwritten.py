"""--deep on whole tensors of zeros: weights that were never written, and those that start so."""

import numpy as np
import pytest
from checks.checkpoint import kit

LAYER = {
    "attn.k_proj.weight": (16, 16),
    "attn.o_proj.weight": (16, 16),
    "attn.q_proj.weight": (16, 16),
    "mlp.down_proj.bias": (16,),
    "mlp.down_proj.weight": (16, 24),
    "mlp.up_proj.weight": (24, 16),
    "post_norm.weight": (16,),
}
LANGUAGE_MODEL = {
    "lm_head.weight": (40, 16),
    "model.embed_tokens.weight": (40, 16),
    **{f"model.layers.{n}.{name}": shape for n in range(3) for name, shape in LAYER.items()},
    "model.norm.weight": (16,),
}
WRITERS = {
    "a.safetensors": kit.save_safetensors,
    "a.msgpack": kit.save_flax,
    "a.pt": lambda path, arrays: kit.save_torch(path, kit.tensors_of(arrays)),
    "legacy.pt": lambda path, arrays: kit.save_torch(
        path, kit.tensors_of(arrays), _use_new_zipfile_serialization=False
    ),
    "dcp": lambda path, arrays: kit.save_dcp(path, kit.tensors_of(arrays)),
    "orbax": kit.save_orbax,
}


def arrays_of(shapes, is_zero=lambda name: False):
    return {
        name: np.zeros(shape, "f4") if is_zero(name) else kit.weights(*shape, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


@pytest.mark.parametrize(
    "shapes",
    [
        LANGUAGE_MODEL,
        {f"layers.{n}.mlp.weight": (32, 32) for n in range(8)},
        {f"w{n}": (32, 32) for n in range(5)},
    ],
)
def test_a_reserved_file_whose_writer_died_before_any_tensor(tmp_path, shapes):
    arrays = arrays_of(shapes)
    for array in arrays.values():
        path = kit.save_safetensors(tmp_path / "a.safetensors", arrays)
        kit.patch(path, start := kit.offset_of(path, array), bytes(path.stat().st_size - start))
        assert kit.check(path).passed
        assert kit.rules(kit.check(path, deep=True)) in (["zero-weights"], ["zeroed-range"])


@pytest.mark.parametrize("name", WRITERS)
def test_zero_weights_fail_in_every_format(tmp_path, name):
    plain = arrays_of({"a.weight": (9, 9), "b.weight": (9, 9)}, lambda name: True)
    assert "zero-weights" in kit.rules(kit.check(WRITERS[name](tmp_path / name, plain), deep=True))
    arrays = arrays_of(LANGUAGE_MODEL, lambda name: "embed_tokens" in name)
    finding = kit.only_error(
        WRITERS[name](tmp_path / "b" / name, arrays), "zero-weights", deep=True
    )
    assert finding.tensor == "model.embed_tokens.weight"


def test_a_shard_of_one_tensor_and_a_chunk_that_were_never_written(tmp_path):
    path = kit.save_safetensors(tmp_path / "a.safetensors", {"lm_head.weight": np.zeros((40, 16))})
    kit.only_error(path, "zero-weights", deep=True)
    options = {"use_ocdbt": False, "use_compression": False, "chunk_bytes": 8000}
    folder = kit.save_orbax(tmp_path / "orbax", {"kernel": kit.weights(80, 50)}, **options)
    chunk = kit.largest_file(folder / "kernel")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    assert kit.only_error(folder, "zero-weights", deep=True).path == str(chunk)


def and_zeros(*names, shape=(16, 16)):
    return arrays_of(LANGUAGE_MODEL) | {name: np.zeros(shape, "f4") for name in names}


HEALTHY = {
    "biases and norms at step 0": arrays_of(LANGUAGE_MODEL, lambda n: "bias" in n or "norm" in n),
    "output layers": arrays_of(
        LANGUAGE_MODEL, lambda n: "o_proj" in n or "down" in n or "lm_" in n
    ),
    "muP queries": arrays_of(LANGUAGE_MODEL, lambda name: "q_proj" in name),
    "LoRA": and_zeros("z.k_proj.lora_B.weight", "z.lora_embedding_A", "z.v_proj.lora_B.weight"),
    "adapters": and_zeros(*(f"z.{n}.adapter.up_proj.weight" for n in range(4))),
    "ControlNet": and_zeros(*(f"zero_convs.{n}.0.weight" for n in range(12)), shape=(8, 8, 1, 1)),
    "DiT": and_zeros("z.adaLN_modulation.1.weight", "z.final_layer.linear.weight"),
    "UNet": and_zeros("out.2.weight", "output_blocks.9.out_layers.3.weight", "proj_out.weight"),
    "moments": and_zeros(*(f"{m}.{n}" for m in ("opt.mu", "v", "z.nu") for n in LANGUAGE_MODEL)),
    "buffers": and_zeros("z.attn_mask", "z.kv_cache", "z.mask_token", "z.pos_embed"),
    "a last layer": arrays_of({"0.weight": (16, 8), "2.weight": (8, 16)}, lambda n: "2" in n),
    "only moments": arrays_of({"state.0.exp_avg": (16, 16)}, lambda name: True),
    "OFT": arrays_of({f"{n}.k_proj.oft_R.weight": (4, 99) for n in range(4)}, lambda name: True),
    "only biases": arrays_of({"a.bias": (512,), "b.bias": (512,)}, lambda name: True),
}


@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize("name", ["a.safetensors", "a.msgpack", "a.pt"])
def test_zeros_by_design_pass(tmp_path, name, kind):
    kit.assert_clean(WRITERS[name](tmp_path / name, HEALTHY[kind]))


def test_fresh_moments_in_a_file_of_their_own_pass(tmp_path):
    moments = arrays_of(LANGUAGE_MODEL, lambda name: True)
    kit.assert_clean(kit.save_safetensors(tmp_path / "optimizer.safetensors", moments))


def test_a_pass_names_the_zero_weights_that_it_cannot_judge(tmp_path):
    path = kit.save_safetensors(tmp_path / "a.safetensors", and_zeros("z.head.weight"))
    assert "z.head.weight" in " ".join(kit.assert_clean(path).not_checked)


def save_with_zero_tail(folder, name, shape, values):
    array = kit.weights(*shape)
    array.reshape(-1)[-values:] = 0
    return kit.save_safetensors(folder / "a.safetensors", {name: array})


@pytest.mark.parametrize("shape", [(32, 64, 3, 3), (48, 200, 1, 1), (64, 80, 3), (3, 3, 64, 32)])
@pytest.mark.parametrize("values", [1023, 1025, 4130])
def test_a_file_that_ends_in_zeros_inside_a_convolution(tmp_path, shape, values):
    path = save_with_zero_tail(tmp_path, "layer4.conv2.weight", shape, values)
    kit.only_error(path, "zeroed-range", deep=True)


def test_zero_rows_at_the_end_of_a_file_may_be_padding(tmp_path):
    for name in ("pooler.dense.weight", "shared.weight"):
        path = save_with_zero_tail(tmp_path, name, (64, 512), 1024)
        assert f"zero rows that end {name}" in " ".join(kit.assert_clean(path).not_checked)


def test_input_channels_that_were_added_as_zeros_pass(tmp_path):
    array = kit.weights(16, 64, 3, 3) * (np.arange(64) < 32)[:, None, None]
    kit.assert_clean(kit.save_safetensors(tmp_path / "a.safetensors", {"conv.weight": abs(array)}))
