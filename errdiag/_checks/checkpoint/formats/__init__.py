"""The table of formats. Modules are named, not imported: a check loads only those it meets."""

from errdiag._checks.checkpoint.formats.interface import Format

ORBAX_TREE = r"_METADATA|_sharding|manifest\.ocdbt|ocdbt\.process_\w+|array_metadatas"
HUB_SUFFIX = r"(safetensors|bin|msgpack)"  # what from_pretrained loads

#: Formats claim entries, and apply their resume rules, in this order. So one that is made of
#: another's files comes before it. Single files are read last, by the first row that fits.
FORMATS = (
    Format("the Hugging Face cache", "hub_cache", r"snapshots"),
    Format(
        "Orbax",
        "orbax",
        rf"{ORBAX_TREE}|_CHECKPOINT_METADATA|orbax\.checkpoint|checkpoint",
        files_index=r"_METADATA|_sharding",
        items_index=r"_CHECKPOINT_METADATA",
        temporary=r"(.*?)\.orbax-checkpoint-tmp.*",
        run_markers=r"\*/_CHECKPOINT_METADATA|[^*]*\.orbax-checkpoint-tmp.*",
    ),
    Format("Orbax", "orbax_items", r"metadata|metrics|(jax|np)_random_key(_metadata)?"),
    Format(
        "EasyDeL",
        "easydel",
        r"tensorstore_index\.json|\w+_structure\.json|model|tx",
        run_markers=r"\*/tensorstore_index\.json",
    ),
    Format(
        "DCP", "dcp", r"(__\d+)?\.metadata(\.tmp)?|__\d+_\d+\.distcp", files_index=r"\.metadata"
    ),
    Format("DCP", "dcp_safetensors", r"shard-\d+-.+-\d+-of-\d+\.safetensors"),
    Format("ferrotorch", "ferrotorch", r"metadata\.json|rank_\d+\.safetensors"),
    Format(
        "DeepSpeed",
        "deepspeed",
        r"latest|global_step\d+|.*mp_rank_\d+_(model|optim)_states\.pt",
        run_markers=r"(\*/)?latest",
    ),
    Format(
        "Trainer",
        "trainer",
        r"trainer_state\.json|training_args\.bin",
        temporary=r"tmp-(checkpoint-\d+)",
        run_markers=r"\*/trainer_state\.json|training_args\.bin",
    ),
    Format("Megatron", "megatron", run_markers=r"latest_checkpointed_iteration\.txt"),
    Format("diffusers", "diffusers", r"model_index\.json"),
    Format("transformers", "transformers", rf"(adapter_)?config\.json|.+\.{HUB_SUFFIX}(\..+)?"),
    Format(
        "torch.save",
        "torch_save",
        suffixes=r"bin|ckpt|pt|pth|pth\.tar",
        head=rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.data/serialization_id|data/\d)"
        rb"|\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
        names=r"((diffusion_)?pytorch|adapter)_model([-._].+)?\.bin|random_states_\d+\.pkl"
        r"|(training_args|optimizer|scheduler)\.(bin|pt)|rng_state(_\d+)?\.pth",
        likely_names=r".+\.(pt|pth|ckpt|pth\.tar)",
        step_files=r"(?:.*[-_])?(step=){number}(?:[-_].*)?({suffix})",  # Lightning's
    ),
    Format(
        "safetensors",
        "safetensors",
        suffixes=r"safetensors",
        head=rb'.{4}\0{4}\s*\{\s*["}]',
        names=r".+\.safetensors",
        likely_names=r".+\.sft",
        temporary=r"\.tmp[0-9A-Za-z]{6}",
    ),
    Format(
        "Flax",
        "flax",
        suffixes=r"msgpack",
        head=rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9].*(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93",
        names=r".+\.msgpack",
        likely_names=r"checkpoint_\d+|.+\.flax",
        temporary=r"(?:checkpoint|ckpt)_tmp",
        step_files=r"((?:checkpoint|ckpt)_){number}()",
    ),
)

#: The suffixes of weights: that errdiag reads; with other saved state; with whole models; all.
READABLE = rf"\.(?:{'|'.join(row.suffixes for row in FORMATS)})"
SAVED_STATE = rf"(?:{READABLE}|\.(?:eqx|npz|pickle|pkl))"
LOADABLE = rf"(?:{SAVED_STATE}|\.(?:gguf|h5|keras|onnx))"
ANY_WEIGHTS = rf"(?:{LOADABLE}|\.(?:hdf5|npy|pb|pt2|tflite))"
