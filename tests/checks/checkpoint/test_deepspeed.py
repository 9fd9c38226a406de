"""DeepSpeed itself needs a compiler and a launcher, so these files only follow its layout."""

import shutil

import pytest
import torch
from checks.checkpoint import kit

SHAPES = {"0.weight": torch.Size([9, 5]), "0.bias": torch.Size([9])}


def optimizer_file(rank, prefix=""):
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def save_tag(run, step, stage, ranks=2, prefix=""):
    tag = run / f"global_step{step}"
    for rank in range(ranks):
        model = {
            "module": {n: torch.randn(0 if stage == 3 else shape) for n, shape in SHAPES.items()},
            "param_shapes": [SHAPES],
            "dp_world_size": ranks,
            "mp_world_size": 1,
            "global_steps": step,
            "ds_config": {"zero_optimization": {"stage": stage}},
        }
        adam = {"state": {0: {"step": torch.tensor(float(step))}}}
        if stage == 3:
            kit.save_torch(tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", model)
            flat = torch.randn(sum(-(-shape.numel() // ranks) for shape in SHAPES.values()))
            state = {
                "partition_count": ranks,
                "fp32_flat_groups": [flat],
                "optimizer_state_dict": adam,
            }
        else:
            kit.save_torch(tag / "mp_rank_00_model_states.pt", model)
            flat = torch.randn(54).tensor_split(ranks)[rank].clone()
            state = {"partition_count": [ranks], "base_optimizer_state": adam}
            state["single_partition_of_fp32_groups"] = [flat]
            state["param_slice_mappings"] = [
                {"0.weight": {"numel": min(len(flat), 45 - rank * len(flat))}}
            ]
        kit.save_torch(tag / optimizer_file(rank, prefix), {"optimizer_state_dict": state})
    (run / "latest").write_text(tag.name)
    return tag


@pytest.mark.parametrize("prefix", ["", "bf16_"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_last_rank_is_missed_though_no_name_counts_the_ranks(tmp_path, stage, prefix):
    tag = save_tag(tmp_path, 4, stage, prefix=prefix)
    kit.assert_clean(tmp_path, world_size=2)
    assert kit.listed(tmp_path)["0.weight"] == ("float32", (9, 5))
    kit.only_error(tmp_path, "world-size", world_size=4)
    (tag / optimizer_file(1, prefix)).unlink()
    assert kit.only_error(tmp_path, "missing-shard").path.endswith(optimizer_file(1, prefix))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_missing_model_file(tmp_path, stage):
    sorted(save_tag(tmp_path, 4, stage).glob("*model_states.pt"))[0].unlink()
    assert "model_states" in kit.only_error(tmp_path, "missing-shard").path


@pytest.mark.parametrize("stage", [2, 3])
def test_a_partition_from_another_step_or_world_size(tmp_path, stage):
    older, wider = save_tag(tmp_path / "a", 2, stage), save_tag(tmp_path / "b", 4, stage, ranks=3)
    tag = save_tag(tmp_path / "run", 4, stage)
    shutil.copy(older / optimizer_file(0), tag)
    finding = kit.only_error(tag, "shard-mismatch", deep=True)
    assert "is 2 here and 4 on other ranks" in finding.message
    assert finding.path.endswith(optimizer_file(0))
    shutil.copy(wider / optimizer_file(0), tag)
    assert "for 3 ranks" in kit.only_error(tag, "shard-mismatch").message


@pytest.mark.parametrize("stage", [2, 3])
def test_a_partition_of_another_model(tmp_path, stage):
    path = save_tag(tmp_path, 4, stage) / optimizer_file(1)
    state = torch.load(path)
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    state["optimizer_state_dict"][key] = [torch.randn(5)]
    torch.save(state, path)
    kit.only_error(tmp_path, "shard-mismatch")


def test_one_ranks_partition_under_the_name_of_another(tmp_path):
    tag = save_tag(tmp_path, 4, 2)
    shutil.copy(tag / optimizer_file(0), tag / optimizer_file(1))
    assert kit.only_error(tag, "shard-mismatch").tensor == "0.weight"


def test_a_tag_may_have_any_name(tmp_path):
    save_tag(tmp_path, 4, 2).rename(tmp_path / "final")
    (tmp_path / "latest").write_text("final")
    kit.assert_clean(tmp_path)
    (tmp_path / "latest").write_text("best")
    kit.only_error(tmp_path, "bad-metadata")


def test_latest_decides_which_tag_a_resume_takes(tmp_path):
    (save_tag(tmp_path, 6, 2) / optimizer_file(1)).unlink()
    save_tag(tmp_path, 4, 2)
    assert "global_step6" in kit.only_warning(tmp_path, "uncommitted").path
    (tmp_path / "latest").write_text("global_step8\n")
    assert "global_step8" in kit.only_error(tmp_path, "bad-metadata").message
    assert kit.details(kit.check(tmp_path, latest_good=True))["latest_good"].endswith("step4")
    shutil.rmtree(tmp_path / "global_step6")
    (tmp_path / "latest").unlink()
    kit.only_error(tmp_path, "missing-metadata")


def test_inside_a_trainer_step_it_stands_in_for_the_optimizer(tmp_path):
    step = save_tag(tmp_path / "checkpoint-4", 4, 3).parent
    for name in ("training_args.bin", "rng_state_0.pth", "rng_state_1.pth"):
        kit.save_torch(step / name, {})
    kit.write_json(step / "trainer_state.json", {"global_step": 4})
    for target in (tmp_path, step):
        assert kit.details(kit.assert_clean(target))["latest_good"] == str(step)
    (step / "global_step4" / optimizer_file(1)).unlink()
    kit.only_error(tmp_path, "missing-shard")


def test_the_model_file_and_the_partitions_are_from_one_step(tmp_path):
    older, tag = save_tag(tmp_path, 2, 2), save_tag(tmp_path, 8, 2)
    shutil.copy(older / "mp_rank_00_model_states.pt", tag)
    finding = kit.only_error(tag, "shard-mismatch", deep=True)
    assert finding.path.endswith("model_states.pt") and "from step 2" in finding.message
    save_tag(tmp_path, 8, 2)
    for rank in range(2):
        shutil.copy(older / optimizer_file(rank), tag)
    kit.only_warning(tag, "shard-mismatch", deep=True)  # as a reset of the optimizer looks so too
    model = tag / "mp_rank_00_model_states.pt"
    torch.save({**torch.load(model), "skipped_steps": 6}, model)
    kit.assert_clean(tag)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_file_and_a_partition_in_each_others_place(tmp_path, order):
    tag = save_tag(tmp_path, 4, 2)
    source, target = (tag / "mp_rank_00_model_states.pt", tag / optimizer_file(1))[::order]
    shutil.copy(source, target)
    assert kit.only_error(tag, "wrong-content").path == str(target)
