"""The table of formats. Modules are named, not imported: a check loads only those it meets."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from errdiag._checks.checkpoint.formats.interface import Contents
    from errdiag._checks.checkpoint.inspection import Inspection
    from errdiag._checks.checkpoint.storage.entries import Entry


class FolderFormat(NamedTuple):
    """The module's `check(folder, inspection)` is called if a name in the folder is a `marker`."""

    module: str
    marker: str


class FileFormat(NamedTuple):
    """The module's `read(file) -> Contents` is called for a file that starts with `head`.

    So it is for one called `name`, which a loader reads as this format whatever it holds, and for
    one called `likely_name` unless it holds something else that we know.
    """

    module: str
    head: bytes
    name: str
    likely_name: str


ORBAX_TREE = r"_METADATA|_sharding|manifest\.ocdbt|ocdbt\.process_\w+|array_metadatas"
_SHARD = r"-\d+-of-\d+"

FOLDER_FORMATS = (
    FolderFormat("hub_cache", r"snapshots"),
    FolderFormat("orbax", rf"{ORBAX_TREE}|_CHECKPOINT_METADATA|orbax\.checkpoint|checkpoint"),
    FolderFormat("orbax_items", r"metadata|metrics|(jax|np)_random_key(_metadata)?"),
    FolderFormat("easydel", r"tensorstore_index\.json|\w+_structure\.json|model|tx"),
    FolderFormat("dcp", r"(__\d+)?\.metadata(\.tmp)?|__\d+_\d+\.distcp"),
    FolderFormat("dcp_safetensors", rf"shard-\d+-.+{_SHARD}\.safetensors"),
    FolderFormat("ferrotorch", r"metadata\.json|rank_\d+\.safetensors"),
    FolderFormat("deepspeed", r"latest|global_step\d+|.*mp_rank_\d+_(model|optim)_states\.pt"),
    FolderFormat("trainer", r"trainer_state\.json|training_args\.bin"),
    FolderFormat("diffusers", r"model_index\.json"),
    FolderFormat("transformers", r"(adapter_)?config\.json|.+\.(safetensors|bin|msgpack)(\..+)?"),
)
FILE_FORMATS = (
    FileFormat(
        "torch_save",
        rb"PK\x03\x04.{26}[^/]*/(data\.pkl|\.data/serialization_id|data/\d)"
        rb"|\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
        r"((diffusion_)?pytorch|adapter)_model([-._].+)?\.bin|(training_args|optimizer|scheduler)"
        r"\.(bin|pt)|rng_state(_\d+)?\.pth|random_states_\d+\.pkl",
        r".+\.(pt|pth|ckpt|pth\.tar)",
    ),
    FileFormat("safetensors", rb'.{4}\0{4}\s*\{\s*["}]', r".+\.safetensors", r".+\.sft"),
    FileFormat(
        "flax",
        rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9].*(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93",
        r".+\.msgpack",
        r"checkpoint_\d+|.+\.flax",
    ),
)


def folder_checks(names: Iterable[str]) -> Iterator[Callable[[Entry, Inspection], None]]:
    listing = "\n".join(names)
    for module, marker in FOLDER_FORMATS:
        if re.search(rf"(?m)^({marker})$", listing):
            yield importlib.import_module(f"{__name__}.{module}").check


def reader_of(file_format: FileFormat) -> Callable[[Entry], Contents]:
    module = importlib.import_module(f"{__name__}.{file_format.module}")
    read: Callable[[Entry], Contents] = module.read
    return read
