"""The pickle in which torch.distributed.checkpoint says where every chunk is."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from errdiag._checks.checkpoint.containers.pickles import Instance, fields_of, unpickle
from errdiag._checks.checkpoint.containers.torch_tensors import dtype_of
from errdiag._checks.checkpoint.faults import PICKLE_LIMIT, Damage, Fault, require_within
from errdiag._checks.checkpoint.formats.torch_save import is_misspelt, pickle_faults
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.tensors import Shape, Tensor, as_shape, is_count, show
from errdiag._checks.checkpoint.tiling import Box

_MOST_OPCODES = 500_000_000  # a chunk takes about seventy
_LAYOUT = re.compile(r"torch\.(strided|jagged|_mkldnn|sparse_\w+)")
_MEMORY_FORMATS = ((0,), (1,), (2,))


class Slice(NamedTuple):
    """A range of a data file that holds one torch.save zip."""

    file: str
    offset: int
    length: int
    name: str
    tensor: Tensor | None  # None for a value that is no tensor
    sizes: Shape
    is_transformed: bool


class Metadata(NamedTuple):
    chunks: dict[Tensor, list[Box]]
    slices: list[Slice]
    faults: list[Fault]


def read_metadata(file: Entry, part: str) -> Metadata:
    require_within(PICKLE_LIMIT, file.size, "has a pickle")
    pickle = unpickle(io.BytesIO(file.read(0, file.size)), file.size, _MOST_OPCODES)
    top = fields_of(pickle.value)
    items, stored = top.get("state_dict_metadata"), top.get("storage_data")
    if not isinstance(items, dict) or not isinstance(stored, dict):
        raise Damage("corrupt", "is a pickle, but not of a checkpoint's Metadata")
    places = {}
    for index, place in stored.items():
        fields = fields_of(index) if _is_a(index, "MetadataIndex") else {}
        if isinstance(name := fields.get("fqn"), str) and all(type(key) is str for key in fields):
            places[name, as_shape(fields.get("offset"))] = place
    metadata = Metadata({}, [], list(pickle_faults(file.path, pickle)))
    metadata.faults.extend(_misspelt_names(file, top.get("planner_data")))
    for name, item in items.items():
        try:
            _add_item(metadata, places, part, name, item)
        except Damage as damage:
            metadata.faults.append(damage.at(file.path))
    return metadata


def _is_a(value: Any, class_name: str) -> bool:
    """Whether `value` is of that class. With no checksum, one changed bit can name another."""
    if not isinstance(value, Instance):
        return False
    module, _, name = value.kind.rpartition(".")
    return name.endswith(class_name) and (name.lstrip("_") != class_name or "." in module)


def _misspelt_names(file: Entry, paths: Any) -> Iterator[Fault]:
    """Compares the two copies of a nested item's name: whole, and as the keys that lead to it."""
    for name, keys in paths.items() if isinstance(paths, dict) else ():
        if isinstance(keys, tuple) and all(isinstance(key, str | int) for key in keys):
            joined = ".".join(map(str, keys))
            if isinstance(name, str) and name != joined and is_misspelt(name, joined):
                text = f"spells one item both as {name!r} and as {joined!r}"
                yield Fault("corrupt", file.path, text, name)


def _add_item(metadata: Metadata, places: dict[Any, Any], part: str, name: Any, item: Any) -> None:
    if not isinstance(name, str) or not isinstance(item, Instance):
        raise Damage("bad-metadata", "has an item with no name or no type")
    if _is_a(item, "BytesStorageMetadata"):
        metadata.slices.append(_slice(places.get((name, None)), name, None, ((), ())))
        return
    fields = fields_of(item) if _is_a(item, "TensorStorageMetadata") else {}
    shape, chunks = as_shape(fields.get("size")), fields.get("chunks")
    dtype = _dtype(fields.get("properties"))
    if shape is None or dtype is None or not isinstance(chunks, list):
        raise Damage("bad-metadata", f"has no valid shape, dtype and chunks for {name}", name)
    tensor = Tensor(part, name, dtype, shape)
    boxes = [_box(chunk, name) for chunk in chunks]
    metadata.chunks[tensor] = boxes
    # Empty chunks share their offsets with others, and are never read.
    metadata.slices.extend(
        _slice(places.get((name, box[0])), name, tensor, box) for box in boxes if all(box[1])
    )


def _dtype(properties: Any) -> str | None:
    """The dtype, or None if torch could not rebuild one of the properties."""
    state = properties.state if _is_a(properties, "TensorProperties") else None
    if not isinstance(state, tuple):
        return dtype_of(fields_of(state).get("dtype"))
    dtype, layout, _, memory_format = (*state, *[None] * 4)[:4]
    return dtype_of(dtype) if _is_layout(layout) and _is_memory_format(memory_format) else None


def _is_layout(value: Any) -> bool:
    names = value.args if _is_a(value, "get_layout") else ()
    return any(isinstance(name, str) and _LAYOUT.fullmatch(name) for name in names)


def _is_memory_format(value: Any) -> bool:
    if _is_a(value, "MEM_FORMAT_ENCODING"):
        return value.args in _MEMORY_FORMATS
    # Some releases of Python 3.11 pickle the member of an enum by its name.
    return isinstance(value, Instance) and value.kind.endswith(".getattr")


def _box(chunk: Any, name: str) -> Box:
    fields = fields_of(chunk) if _is_a(chunk, "ChunkStorageMetadata") else {}
    offsets, sizes = as_shape(fields.get("offsets")), as_shape(fields.get("sizes"))
    if offsets is None or sizes is None:
        raise Damage("bad-metadata", f"has a chunk of {name} with no offsets and sizes", name)
    return offsets, sizes


def _slice(place: Any, name: str, tensor: Tensor | None, box: Box) -> Slice:
    fields = fields_of(place) if _is_a(place, "StorageInfo") else {}
    file, offset, length = (fields.get(key) for key in ("relative_path", "offset", "length"))
    if not isinstance(file, str) or not is_count(offset) or not is_count(length):
        what = f"the chunk of {name} at {show(box[0])}" if tensor else name
        raise Damage("bad-metadata", f"does not say where {what} is stored", name)
    is_transformed = bool(fields.get("transform_descriptors"))
    return Slice(file, offset, length, name, tensor, box[1], is_transformed)
