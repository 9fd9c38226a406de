"""The pickle in which torch.distributed.checkpoint says where every chunk is."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

from errdiag._checkpoints.faults import Damage, Fault
from errdiag._checkpoints.formats.torch_save import pickle_faults
from errdiag._checkpoints.formats.torch_tensors import dtype_of
from errdiag._checkpoints.pickles import Instance, fields_of, require_small, unpickle
from errdiag._checkpoints.storage import Entry
from errdiag._checkpoints.tensors import Shape, Tensor, as_shape, is_count, show
from errdiag._checkpoints.tiling import Box

_MOST_OPCODES = 500_000_000  # a chunk takes about seventy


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
    require_small(file.size)
    pickle = unpickle(io.BytesIO(file.read(0, file.size)), file.size, _MOST_OPCODES)
    top = fields_of(pickle.value)
    items, stored = top.get("state_dict_metadata"), top.get("storage_data")
    if not isinstance(items, dict) or not isinstance(stored, dict):
        raise Damage("corrupt", "is a pickle, but not of a checkpoint's Metadata")
    places = {}
    for index, place in stored.items():
        fields = fields_of(index)
        if isinstance(name := fields.get("fqn"), str):
            places[name, as_shape(fields.get("offset"))] = place
    metadata = Metadata({}, [], list(pickle_faults(file.path, pickle)))
    for name, item in items.items():
        try:
            _add_item(metadata, places, part, name, item)
        except Damage as damage:
            metadata.faults.append(damage.at(file.path))
    return metadata


def _add_item(metadata: Metadata, places: dict[Any, Any], part: str, name: Any, item: Any) -> None:
    if not isinstance(name, str) or not isinstance(item, Instance):
        raise Damage("bad-metadata", "has an item with no name or no type")
    if item.kind.endswith("BytesStorageMetadata"):
        metadata.slices.append(_slice(places.get((name, None)), name, None, ((), ())))
        return
    fields = fields_of(item)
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
    state = properties.state if isinstance(properties, Instance) else None
    first = state[0] if isinstance(state, tuple) and state else fields_of(state).get("dtype")
    return dtype_of(first)


def _box(chunk: Any, name: str) -> Box:
    fields = fields_of(chunk)
    offsets, sizes = as_shape(fields.get("offsets")), as_shape(fields.get("sizes"))
    if offsets is None or sizes is None:
        raise Damage("bad-metadata", f"has a chunk of {name} with no offsets and sizes", name)
    return offsets, sizes


def _slice(place: Any, name: str, tensor: Tensor | None, box: Box) -> Slice:
    fields = fields_of(place)
    file, offset, length = (fields.get(key) for key in ("relative_path", "offset", "length"))
    if not isinstance(file, str) or not is_count(offset) or not is_count(length):
        what = f"the chunk of {name} at {show(box[0])}" if tensor else name
        raise Damage("bad-metadata", f"does not say where {what} is stored", name)
    return Slice(
        file, offset, length, name, tensor, box[1], bool(fields.get("transform_descriptors"))
    )
