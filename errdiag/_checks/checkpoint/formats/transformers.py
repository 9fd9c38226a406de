"""A transformers, diffusers or PEFT folder: a config, and weights in one file or in shards."""

from __future__ import annotations

import re

from errdiag._checks.checkpoint.contents import check_gathered, read_files
from errdiag._checks.checkpoint.formats import HUB_SUFFIX, LOADABLE, shard_index
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage import imposters
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.storage.json_files import read_json
from errdiag._checks.checkpoint.tensors import Tensor
from errdiag._core.failure import Json, Severity

WEIGHTS = (
    r"((diffusion_)?(pytorch_|flax_)?|adapter_)model"
    r"([-.](?!.*(step|epoch|iter|ckpt|checkpoint)[-_=]?\d).+)?"  # a variant or a shard, not a step
    rf"\.{HUB_SUFFIX}"
)
_ANY_WEIGHTS = rf".+({LOADABLE}|\.distcp|\.index\.json)"
_TRAINING_STATE = r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+"
# Weights may lie in a folder below, but not in these or the numbered ones of sentence-transformers.
_FOLDERS_WITHOUT_WEIGHTS = r"(\.|\d+_|tokenizer|optimizer).*|runs|logs?|wandb|tensorboard"
_TOKENIZER = r"(tokenizer(_config)?|vocab|special_tokens_map)\.json|(spiece|tokenizer)\.model"
_FRAMEWORKS = ("safetensors", "bin", "msgpack")


def check(folder: Entry, inspection: Inspection) -> None:
    has_weights = bool(inspection.unclaimed(folder, rf"{WEIGHTS}|{shard_index.INDEX}"))
    configs = _read_configs(folder, inspection) if has_weights else {}
    if not has_weights:
        _check_config_alone(folder, inspection)
    found_any = False
    for extension in _FRAMEWORKS:
        # from_pretrained takes safetensors where there are any, and never opens the others.
        is_spare = found_any and extension == "bin"
        with inspection.harmless("the loader prefers the safetensors beside it", when=is_spare):
            models = _read_weights(folder, inspection, extension)
            for name, tensors in models.items():
                # The first model stands for the folder, so it is the same part in any packaging.
                part = folder.below(name) if found_any else folder.path
                inspection.add(Tensor(part, *tensor[1:]) for tensor in tensors)
                _check_model(folder, inspection, name, tensors, configs)
                found_any = True
    if has_weights:
        files = inspection.unclaimed(folder, _TOKENIZER)
        list(inspection.parse_all(files, _probe_tokenizer, binary=False))


def check_has_weights(
    folder: Entry, inspection: Inspection, config: str, severity: Severity = "error"
) -> None:
    """Reports a folder whose `config` describes a model, and that has no weights."""
    inspection.claim([folder.children[config]])
    if not any(map(may_hold_weights, folder.children.values())):
        expected = "adapter_model" if config.startswith("adapter") else "model"
        text = f"is missing: {config} has no weights beside it"
        path = folder.below(f"{expected}.safetensors")
        inspection.fail("missing-shard", path, text, severity=severity)


def may_hold_weights(entry: Entry) -> bool:
    if entry.is_folder:
        return not re.fullmatch(_FOLDERS_WITHOUT_WEIGHTS, entry.name)
    is_state = re.fullmatch(_TRAINING_STATE, entry.name)
    return not is_state and re.fullmatch(_ANY_WEIGHTS, entry.name) is not None


def _probe_tokenizer(file: Entry) -> None:
    """Checks only its ends, as a vocabulary takes longer to parse than all the headers."""
    imposters.reject_stand_in(file)
    if file.name.endswith(".json") and file.read(max(file.size - 16, 0), 16).rstrip()[-1:] != b"}":
        read_json(file)


def _read_configs(folder: Entry, inspection: Inspection) -> dict[str, Json]:
    if inspection.unclaimed(folder, r"adapter_model\..+"):
        inspection.require(folder, "adapter_config.json", "; PEFT needs it", "missing-metadata")
    elif "generation_config.json" in folder.children:
        inspection.require(folder, "config.json", "; the loader needs it", "missing-metadata")
    files = [folder.find(name) for name in ("config.json", "adapter_config.json")]
    configs = {file.name: inspection.json(file) or {} for file in files if file}
    with inspection.harmless("the loader falls back on config.json"):
        inspection.json(folder.find("generation_config.json"))
    return configs


def _check_config_alone(folder: Entry, inspection: Inspection) -> None:
    for file in inspection.unclaimed(folder, r"(adapter_)?config\.json"):
        is_readable = file.kind == "file"
        if is_readable and re.search(rb'"(architectures|peft_type)"', file.read(0, 1 << 20)):
            # Further down, it may be a copy that is kept beside a tokenizer.
            is_top = folder is inspection.root or "/snapshots/" in folder.location
            severity: Severity = "error" if is_top else "warning"
            check_has_weights(folder, inspection, file.name, severity)


def _read_weights(folder: Entry, inspection: Inspection, extension: str) -> dict[str, list[Tensor]]:
    """The tensors of each model, by the name of its index or its single file."""
    models = shard_index.check_sharded(folder, inspection, extension)
    singles = [f for f in inspection.unclaimed(folder, WEIGHTS) if f.name.endswith(extension)]
    return models | {f.name: contents.tensors for f, contents in read_files(inspection, singles)}


def _check_model(
    folder: Entry,
    inspection: Inspection,
    name: str,
    tensors: list[Tensor],
    configs: dict[str, Json],
) -> None:
    path = folder.below(name)
    check_gathered(inspection, path, tensors, sure=bool(configs))
    if any(fault.path.startswith(folder.below("")) for fault in inspection.faults):
        return  # what follows would only repeat it
    if configs and not tensors:
        inspection.fail("empty-weights", path, "holds no tensors at all")
    elif not name.startswith("adapter") and _lacks_head(tensors, configs.get("config.json", {})):
        text = "has no lm_head.weight, though config.json says that it is not tied"
        hint = "The loader initialises it at random. Save the whole model, not its base."
        inspection.fail("missing-tensor", path, text, "lm_head.weight", hint=hint)


def _lacks_head(tensors: list[Tensor], config: Json) -> bool:
    names = [tensor.name for tensor in tensors]
    return (
        config.get("tie_word_embeddings") is False
        and "ForCausalLM" in str(config.get("architectures"))
        and "model.embed_tokens.weight" in names
        and all(re.match(r"model\.(embed_tokens|layers|norm)\.", name) for name in names)
    )
