"""A Hugging Face Trainer checkpoint. This sees that its files are there; the walk checks them."""

from __future__ import annotations

import re
from functools import partial

from errdiag._checks.checkpoint.containers.pickles import fields_of
from errdiag._checks.checkpoint.contents import read_files
from errdiag._checks.checkpoint.faults import Damage
from errdiag._checks.checkpoint.formats.interface import Run
from errdiag._checks.checkpoint.formats.transformers import WEIGHTS, may_hold_weights
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage.entries import Entry, has_match
from errdiag._checks.checkpoint.storage.json_files import read_object
from errdiag._checks.checkpoint.tensors import is_count
from errdiag._core.failure import Json

_DEEPSPEED = r"latest|global_step\d+"
_OPTIMIZER = rf"{_DEEPSPEED}|.*optimizer(_\d+)?(\.(pt|bin).*)?"  # also FSDP's, XLA's, SageMaker's
_RNG = r"rng_state(_\d+)?\.pth"
_ANY_WEIGHTS = rf"{WEIGHTS}|.+\.index\.json|pytorch_model_fsdp.*|rank.*model\.bin|{_DEEPSPEED}"
_SILENT = "The Trainer resumes without it, silently, and to other weights. "
_HINT = _SILENT + "Copy it again, or resume from an earlier step: --latest-good finds one."


def check(folder: Entry, inspection: Inspection) -> None:
    has = partial(has_match, names=folder.children)
    has_state = has(rf"optimizer\.pt|scheduler\.pt|{_RNG}")
    if not has_state and not re.fullmatch(r"checkpoint-\d+", folder.name):
        return  # the final model, which save_model writes without them
    inspection.recognise("Hugging Face Trainer")
    if state := folder.find("trainer_state.json"):
        _check_state(folder, inspection, state)
    else:
        _report_unfinished(folder, inspection)
    arguments = {}
    for _, contents in read_files(inspection, inspection.unclaimed(folder, r"training_args\.bin")):
        arguments = fields_of(contents.data)
    folders = (entry for entry in folder.children.values() if entry.is_folder)
    if not has(_ANY_WEIGHTS) and not any(map(may_hold_weights, folders)):
        inspection.claim(inspection.unclaimed(folder, r"(adapter_)?config\.json"))
        inspection.require(folder, "model.safetensors", ", and there are no other weights")
    if not state:
        return
    if has_state or has(_OPTIMIZER):
        needed = {"optimizer.pt": _OPTIMIZER, "rng_state.pth": _RNG}
        needed["scheduler.pt"] = rf"scheduler\.(pt|bin)|{_DEEPSPEED}"
        for name in (name for name, pattern in needed.items() if not has(pattern)):
            text = "is missing, though the rest of the training state is there"
            inspection.fail("missing-shard", folder.below(name), text, hint=_HINT)
        _check_rng_files(folder, inspection, arguments)
    elif arguments.get("save_only_model") is False:
        text = "is missing, as are the scheduler and the RNG state: only the weights can be loaded"
        path = folder.below("optimizer.pt")
        inspection.fail("missing-shard", path, text, severity="warning", hint=_HINT)


def resume(run: Run, inspection: Inspection) -> Run:
    if run.folder.children.keys() >= {"latest", "training_args.bin"}:
        return run._replace(steps=[])  # one step, with DeepSpeed's tag inside it
    is_ours = any("trainer_state.json" in step.entry.listing for step in run.steps)
    return run._replace(check_step=_require_state) if is_ours else run


def _require_state(step: Entry, inspection: Inspection) -> None:
    """Reports a step that died so early that only its neighbours show it to be the Trainer's."""
    if step.name.startswith("checkpoint-") and "trainer_state.json" not in step.listing:
        _report_unfinished(step, inspection)


def _report_unfinished(folder: Entry, inspection: Inspection) -> None:
    text = "is missing; the Trainer writes it last, so this save never finished"
    inspection.fail("uncommitted", folder.below("trainer_state.json"), text)


def _check_state(folder: Entry, inspection: Inspection, file: Entry) -> None:
    state = inspection.json(file, _read_state)
    named = re.fullmatch(r"checkpoint-(\d{1,18})", folder.name)
    if state and named and state["global_step"] != int(named[1]):
        text = f"is from step {state['global_step']:,}, and lies in {folder.name}"
        hint = "A resume counts on from that step. Unless the folder was renamed, copy it again."
        inspection.fail("shard-mismatch", file.path, text, severity="warning", hint=hint)


def _read_state(file: Entry) -> Json:
    state = read_object(file)
    if not is_count(state.get("global_step")):
        raise Damage("bad-metadata", 'has no "global_step"')
    return state


def _check_rng_files(folder: Entry, inspection: Inspection, arguments: Json) -> None:
    found = (re.fullmatch(r"rng_state_(\d{1,5})\.pth", name) for name in folder.children)
    present = {int(match[1]) for match in found if match}
    ranks = max(present, default=0) + 1
    processes = fields_of(arguments.get("distributed_state")).get("num_processes")
    if present and is_count(processes):
        ranks = max(ranks, min(processes, 100_000))
    for rank in sorted(set(range(ranks)) - present) if present else ():
        text = f"is missing; {ranks:,} processes saved this step"
        inspection.fail("missing-shard", folder.below(f"rng_state_{rank}.pth"), text, hint=_HINT)
    if wanted := inspection.set_ranks(ranks):
        text = f"has random states for a world size of {ranks:,}, not {wanted:,}"
        hint = "The Trainer resumes all the same, but not with the same batches and dropout."
        inspection.fail("world-size", folder.path, text, severity="warning", hint=hint)
