"""Megatron's run: a file names the iteration to resume from, and it falls back on no other."""

from errdiag._checks.checkpoint.formats.interface import Run
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.runs import follow_pointer, read_pointer


def resume(run: Run, inspection: Inspection) -> Run:
    pointer = run.folder.children["latest_checkpointed_iteration.txt"]
    tag, known = read_pointer(pointer), {"release", *(str(step.number) for step in run.steps)}
    if run.steps[0].entry.name.startswith("iter_") and tag not in known:
        text = f"names the iteration {tag}, which is missing" if tag else "is empty"
        hint = "Restore that folder, or write the number of a good step to this file."
        inspection.fail("bad-metadata", pointer.path, text, hint=hint)
    return follow_pointer(run, pointer)
