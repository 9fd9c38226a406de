import numpy as np
import pytest
from checks.checkpoint import kit

from errdiag import errors

SIZES = [17, 16, 0]


def shard(rank, **changes):
    return {"w": kit.weights(24, SIZES[rank]), **changes}


@pytest.fixture
def folder(tmp_path):
    for rank in range(3):
        kit.save_safetensors(tmp_path / f"rank_{rank}.safetensors", shard(rank))
    spec = {"full_shape": [24, 33], "shard_dim": 1, "shard_sizes": SIZES}
    kit.write_json(tmp_path / "metadata.json", {"num_ranks": 3, "tensor_specs": {"w": spec}})
    return tmp_path


def test_uneven_shards_are_healthy_and_load_on_any_world_size(folder):
    assert kit.details(kit.assert_clean(folder, world_size=5))["saved_by"] == 3
    assert kit.listed(folder) == {"w": ("float32", (24, 33))}


def test_a_missing_rank_raises_the_error_that_has_its_path(folder):
    (folder / "rank_1.safetensors").unlink()
    with pytest.raises(errors.MissingShardError) as raised:
        kit.check(folder).raise_for_errors()
    assert raised.value.path == str(folder / "rank_1.safetensors")


def test_metadata_alone_is_a_checkpoint_that_lacks_its_ranks(folder):
    for file in folder.glob("rank_*"):
        file.unlink()
    assert kit.rules(kit.check(folder)) == ["missing-shard"] * 3


@pytest.mark.parametrize(
    ("change", "category"),
    [
        ({"shard_dim": 2}, "invalid_argument"),
        ({"shard_sizes": [17, 16]}, "metadata"),
        ({"shard_sizes": [17, 17, 0]}, "metadata"),
        ({"full_shape": "24x33"}, "metadata"),
    ],
)
def test_a_spec_that_contradicts_itself(folder, change, category):
    kit.edit_json(folder / "metadata.json", lambda data: data["tensor_specs"]["w"].update(change))
    finding = kit.only_error(folder, "bad-metadata")
    assert (finding.category, finding.tensor) == (category, "w")


@pytest.mark.parametrize(
    ("tensors", "rule"),
    [
        ({"w": kit.weights(24, 17)}, "shard-mismatch"),
        ({"w": kit.weights(24, 16, dtype=np.float64)}, "shard-mismatch"),
        ({}, "missing-tensor"),
    ],
)
def test_a_shard_that_does_not_fit_its_spec(folder, tensors, rule):
    path = kit.save_safetensors(folder / "rank_1.safetensors", tensors)
    assert kit.only_error(folder, rule).path == str(path)


def test_what_only_resharding_loses_fails_only_with_another_world_size(folder):
    kit.save_safetensors(folder / "rank_0.safetensors", shard(0, extra=kit.weights(2)))
    kit.only_warning(folder, "shard-mismatch", world_size=3)
    assert kit.only_error(folder, "world-size", world_size=2).tensor == "extra"


def test_flat_metadata_for_a_matrix_loads_as_it_was_saved(tmp_path):
    kit.save_safetensors(tmp_path / "rank_0.safetensors", {"w": kit.weights(4, 5)})
    spec = {"full_shape": [20], "shard_dim": 0, "shard_sizes": [20]}
    kit.write_json(tmp_path / "metadata.json", {"num_ranks": 1, "tensor_specs": {"w": spec}})
    kit.only_warning(tmp_path, "shard-mismatch")
    kit.only_error(tmp_path, "world-size", world_size=2)


def test_a_rank_of_an_earlier_larger_save_is_a_leftover(folder):
    (folder / "rank_3.safetensors").write_bytes(b"old")
    kit.only_warning(folder, "leftover")
