"""DCP's HuggingFaceStorageWriter: safetensors for each rank, whose metadata places their chunks."""

from __future__ import annotations

import re

from errdiag._checks.checkpoint.contents import read_files
from errdiag._checks.checkpoint.faults import Damage
from errdiag._checks.checkpoint.formats.interface import Contents
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.storage.json_files import parse_json
from errdiag._checks.checkpoint.tensors import Tensor, as_shape
from errdiag._checks.checkpoint.tiling import Box, check_tiling

_FILE = r"shard-(\d{1,9})-.+-\d+-of-\d+\.safetensors"


def check(folder: Entry, inspection: Inspection) -> None:
    files = inspection.unclaimed(folder, _FILE)
    chunks: dict[str, list[tuple[Tensor, Box]]] = {}
    parsed = 0
    for file, contents in read_files(inspection, files, "sharded DCP safetensors"):
        with inspection.blaming(file.path):
            for tensor, box in _chunks(contents):
                chunks.setdefault(tensor.name, []).append((tensor, box))
            parsed += 1
    inspection.set_ranks(max(int(re.findall(r"\d+", file.name)[0]) for file in files))
    inspection.leave_unchecked("whether the last rank's file is absent: no full shape is recorded")
    for name, found in chunks.items():
        boxes = [box for _, box in found]
        ends = (map(sum, zip(*box, strict=True)) for box in boxes)
        shape = tuple(map(max, zip(*ends, strict=False)))
        tensor = Tensor(folder.path, name, found[0][0].dtype, shape)
        inspection.add([tensor])
        with inspection.blaming(folder.path):
            if any(piece.dtype != tensor.dtype for piece, _ in found):
                raise Damage("shard-mismatch", f"has shards of {name} with different dtypes", name)
            if parsed == len(files):
                check_tiling(tensor, boxes)


def _chunks(contents: Contents) -> list[tuple[Tensor, Box]]:
    text = contents.data.get("DCP_SHARDING_INFO", "{}")
    placed = parse_json(text.encode("utf-8", "replace"), "has DCP_SHARDING_INFO that is")
    chunks = []
    for tensor in contents.tensors:
        whole = {"saved_offsets": [0] * len(tensor.shape)}
        place = placed.get(tensor.name, whole) if isinstance(placed, dict) else None
        offsets = as_shape(place.get("saved_offsets")) if isinstance(place, dict) else None
        if offsets is None or len(offsets) != len(tensor.shape):
            raise Damage("bad-metadata", f"has no valid offsets for {tensor.name}", tensor.name)
        chunks.append((tensor, (offsets, tensor.shape)))
    return chunks
