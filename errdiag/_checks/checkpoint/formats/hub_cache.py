"""A repository in the Hugging Face cache, of whose snapshots the loader takes refs/main."""

from __future__ import annotations

from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage.entries import Entry


def check(folder: Entry, inspection: Inspection) -> None:
    snapshots = folder.children["snapshots"]
    if "blobs" not in folder.children:
        return
    inspection.claim(inspection.unclaimed(folder, "blobs|refs"))
    main = folder.find("refs/main")
    if main is None or not inspection.is_file(main):
        return
    commit = main.read(0, 100).decode("utf-8", "replace").strip()
    if commit not in snapshots.children:
        inspection.fail("missing-shard", snapshots.below(commit), "is missing; refs/main names it")
    if others := [entry for name, entry in snapshots.children.items() if name != commit]:
        inspection.claim(others)
        inspection.leave_unchecked("the snapshots that refs/main does not name")
