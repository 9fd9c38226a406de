"""Checks that zarr arrays have their metadata and all their chunks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from errdiag._checks.checkpoint.containers import zarr
from errdiag._checks.checkpoint.containers.zarr import METADATA_KEYS, Array, Extent
from errdiag._checks.checkpoint.containers.zarr_chunks import ChunkJob
from errdiag._checks.checkpoint.faults import HEADER_LIMIT, Damage, require_within
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage import imposters
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.tensors import Shape, show
from errdiag._core.text import counted

_LFS_POINTER_SIZES = range(125, 140)
_MOST_ABSENT = 100_000  # cells that are looked for in vain
_DEEPEST = 64


class Store(NamedTuple):
    """The keys below `folder`. `manifest` is that of the OCDBT database, if they are in one."""

    folder: Entry
    values: dict[str, Extent]
    manifest: Entry | None = None

    def path_of(self, key: str) -> str:
        return self.manifest.path if self.manifest else self.folder.below(key)

    def lack(self, key: str) -> str:
        """Begins the text of a fault at `path_of(key)`."""
        return f"has no key {key}" if self.manifest else "is missing"

    def array_names(self) -> list[str]:
        parts = (key.rpartition("/") for key in self.values)
        return [name for name, _, last in parts if last in METADATA_KEYS]


class StoredArray(NamedTuple):
    array: Array
    chunks: dict[Shape, Extent]  # those that are present and look whole


def plain_store(folder: Entry, tops: Iterable[Entry]) -> Store:
    """The files in and below `tops`, which lie in `folder`."""
    values = {}
    pending = [(entry.name, entry) for entry in tops]
    while pending:
        key, entry = pending.pop()
        if not entry.is_folder:
            values[key] = Extent(entry, 0, entry.size)
        elif key.count("/") < _DEEPEST:
            pending += ((f"{key}/{name}", child) for name, child in entry.children.items())
    return Store(folder, dict(sorted(values.items())))


def check_arrays(
    inspection: Inspection, store: Store, names: dict[str, str], *, all_chunks_stored: bool
) -> dict[str, StoredArray]:
    """Checks the arrays in `names`, which maps their paths in the store to tensor names."""
    found = {}
    for path, array in _read_metadata(inspection, store, names):
        inspection.add([array.tensor])
        may_omit = array.omits_zero_chunks and not all_chunks_stored
        chunks = _find_chunks(inspection, store, path, array, may_omit=may_omit)
        found[path] = StoredArray(array, chunks)
    if store.manifest is None:
        _check_chunk_files(inspection, found.values())
    jobs = (
        ChunkJob(at.file, at.offset, at.length if at.inline is None else 0, at, array, cell)
        for array, chunks in (found.values() if inspection.config.deep else ())
        for cell, at in chunks.items()
        if at.file.kind == "file"
    )
    inspection.add(jobs=sorted(jobs, key=lambda job: (job.file.path, job.offset)))
    return found


def _read_metadata(
    inspection: Inspection, store: Store, names: dict[str, str]
) -> Iterator[tuple[str, Array]]:
    version_3 = any(key.endswith("/zarr.json") for key in store.values)
    files: dict[Entry, tuple[str, str]] = {}

    def parse(path: str, key: str) -> Array:
        value = store.values[f"{path}/{key}"]
        require_within(HEADER_LIMIT, value.length, "has array metadata")
        data = value.reader()(0, value.length)
        return zarr.parse_array(data, key, store.folder.path, names[path])

    for path, name in names.items():
        key = next((key for key in METADATA_KEYS if f"{path}/{key}" in store.values), None)
        if key is None:
            _report_absent(inspection, store, path, name, METADATA_KEYS[version_3])
        elif store.manifest is None:
            files[store.values[f"{path}/{key}"].file] = path, key
        else:
            with inspection.blaming(store.manifest.path):
                yield path, parse(path, key)
    parsed = inspection.parse_all(files, lambda file: parse(*files[file]), binary=False)
    yield from ((files[file][0], array) for file, array in parsed)


def _report_absent(inspection: Inspection, store: Store, path: str, name: str, key: str) -> None:
    folder = None if store.manifest else store.folder.find(path)
    if folder and folder.children:
        text = f"is missing, so the chunks of {name} cannot be read"
        inspection.fail("missing-metadata", store.path_of(f"{path}/{key}"), text, name)
    else:
        text = f"{store.lack(f'{path}/{key}')}, though the metadata lists the array {name}"
        inspection.fail("missing-shard", store.path_of(path), text, name)


def _find_chunks(
    inspection: Inspection, store: Store, path: str, array: Array, *, may_omit: bool
) -> dict[Shape, Extent]:
    name, grid = array.tensor.name, array.grid
    chunks, first_absent = {}, None
    for cell in islice(array.cells(), len(store.values) + _MOST_ABSENT):
        if value := store.values.get(f"{path}/{array.key(cell)}"):
            chunks[cell] = value
        elif first_absent is None:
            first_absent = f"{path}/{array.key(cell)}"
    if first_absent and may_omit:
        text = "absent chunks of arrays whose writer leaves out those that are all zeros"
        inspection.leave_unchecked(text)
    elif first_absent:
        total = math.prod(grid)
        text = f"{name} lacks {total - len(chunks):,} of its {counted(total, 'chunk')}"
        text = f"{store.lack(first_absent)}: {text}"
        inspection.fail("missing-shard", store.path_of(first_absent), text, name)
    for axis, size in enumerate(grid):
        beyond = f"{path}/{array.key(tuple(size * (a == axis) for a in range(len(grid))))}"
        if beyond in store.values:
            text = f"holds a chunk of {name} beyond its shape, {show(array.tensor.shape)}"
            inspection.fail("shard-mismatch", store.path_of(beyond), text, name)
    return chunks


def _check_chunk_files(inspection: Inspection, arrays: Iterable[StoredArray]) -> None:
    """Drops from each array the chunks whose size or index is wrong."""
    owners = {value.file: stored.array for stored in arrays for value in stored.chunks.values()}

    def check(file: Entry) -> None:
        array = owners[file]
        name, size = array.tensor.name, array.decoded_size
        if file.size == 0:
            raise Damage("truncated", "is empty", name)
        is_pointer_sized = file.size in _LFS_POINTER_SIZES
        if is_pointer_sized and (pointer := imposters.lfs_pointer(file.read(0, file.size))):
            raise pointer
        if array.inner is None and array.codec == "none" and file.size != size:
            rule = "truncated" if file.size < size else "corrupt"
            raise Damage(rule, f"has {file.size:,} bytes, and a chunk of {name} has {size:,}", name)
        zarr.inner_ranges(array, file.read, file.size, "it")

    whole = {file for file, _ in inspection.parse_all(owners, check, binary=False)}
    for file in whole:
        inspection.look_at(file, shard=True)
    for _, chunks in arrays:
        for cell in [cell for cell, value in chunks.items() if value.file not in whole]:
            del chunks[cell]
