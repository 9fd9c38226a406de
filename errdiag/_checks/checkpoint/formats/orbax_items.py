"""Orbax items that no `_CHECKPOINT_METADATA` lists: of old releases, or inside another item."""

from __future__ import annotations

from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.storage.json_files import read_json

_MARKER = "commit_success.txt"


def check(folder: Entry, inspection: Inspection) -> None:
    names = folder.children.keys() - {_MARKER}
    for key in ("jax_random_key", "np_random_key"):
        halves = {key, f"{key}_metadata"}
        if len(names) == 1 and names < halves and folder.children[min(names)].is_folder:
            text = "is missing; a random key is saved as two folders"
            inspection.fail("missing-shard", folder.below(min(halves - names)), text)
    for file in inspection.unclaimed(folder, "metadata|metrics"):
        is_alone = file.kind == "file" and len(names) == 1
        # Other tools use these names too, and not always for JSON.
        if is_alone and (_MARKER in folder.children or file.read(0, 2) == b'{"'):
            list(inspection.parse_all([file], read_json, binary=False))
