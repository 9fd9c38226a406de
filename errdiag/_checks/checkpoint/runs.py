"""Finds the steps in a run folder, and puts them in the order in which a resume takes them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.step import Step
from errdiag._checks.checkpoint.storage.entries import Entry

_WEIGHTS_SUFFIX = r"\.(?:bin|ckpt|msgpack|pt|pth|pth\.tar|safetensors)"
_TEMPORARY_SUFFIX = r"[._-](?:tmp|temp|part|partial|incomplete|crdownload)"
_ORBAX_TEMPORARY = r"\.orbax-checkpoint-tmp.*"
TEMPORARY = (
    rf".*{_ORBAX_TEMPORARY}|tmp-checkpoint-\d+|(?:checkpoint|ckpt)_tmp|\.tmp[0-9A-Za-z]{{6}}"
    rf"|.+{_WEIGHTS_SUFFIX}{_TEMPORARY_SUFFIX}|(?:step|checkpoint)[-_]\d+{_TEMPORARY_SUFFIX}"
)
# Only these words number steps: `text_encoder_2` and `rank_1` are parts, which must all be whole.
_WORD = r"(?i:steps?|checkpoint|ckpt|chkpt|iter|iteration|epoch|update|snapshot)"
_NUMBER = r"(\d{1,18})"
_STEP_FOLDER = re.compile(rf"((?:.*{_WORD}|run)[-_=]?|){_NUMBER}()")
_numbered = re.compile(rf"(.*?){_NUMBER}()").fullmatch
_STEP_FILES = (
    re.compile(rf"(?:.*[-_])?(step=){_NUMBER}(?:[-_].*)?({_WEIGHTS_SUFFIX})"),  # Lightning
    re.compile(rf"((?:.*{_WORD})[-_=]?){_NUMBER}({_WEIGHTS_SUFFIX})"),
    re.compile(rf"((?:checkpoint|ckpt)_){_NUMBER}()"),  # Flax
)
_POINTERS = ("latest", "latest_checkpointed_iteration.txt")


class Run(NamedTuple):
    folder: Entry
    steps: list[Step]  # newest first
    picked: Step | None  # the one that a resume takes


def find_runs(folder: Entry, inspection: Inspection) -> Iterator[Run]:
    """One for each series of names, as `epoch_3` and `step_900` cannot be put in one order."""
    if "latest" in folder.children and "training_args.bin" in folder.children:
        return  # one Trainer step, with DeepSpeed's tag inside it
    series: dict[tuple[str, str], list[Step]] = {}
    entries = inspection.unclaimed(folder)
    prefixes = {m[1] for e in entries if _is_orbax(e) and (m := _numbered(_final_name(e.name)))}
    for entry in entries:
        name = _final_name(entry.name)
        if match := _match_step(entry, name, prefixes):
            reason = "was never committed: it still has its temporary name"
            step = Step(entry, int(match[2]), reason if name != entry.name else None)
            series.setdefault((match[1], match[3]), []).append(step)
    for steps in series.values():
        steps.sort(key=lambda step: (step.number, step.entry.name), reverse=True)
        if any(_has(step.entry, "tensorstore_index.json") for step in steps):
            from errdiag._checks.checkpoint.formats.easydel import in_resume_order

            steps = in_resume_order(steps)
        elif folder.location.startswith(("gs://", "gcs://")):
            steps = list(map(_under_commit_file_protocol, steps))
        _check_iteration(folder, inspection, steps)
        yield _with_pick(folder, steps)


def read_pointer(file: Entry | None) -> str | None:
    """The tag or number in a file such as DeepSpeed's `latest`."""
    if file is None or file.kind != "file":
        return None
    return file.read(0, 256).decode("utf-8", "replace").strip()


def _final_name(name: str) -> str:
    if not re.fullmatch(TEMPORARY, name):
        return name
    return re.sub(rf"^tmp-|{_ORBAX_TEMPORARY}|{_TEMPORARY_SUFFIX}$", "", name)


def _is_orbax(entry: Entry) -> bool:
    is_candidate = entry.is_folder and entry.name[-1:].isdigit()
    return ".orbax-checkpoint-tmp" in entry.name or (
        is_candidate and _has(entry, "_CHECKPOINT_METADATA")
    )


def _match_step(entry: Entry, name: str, orbax_prefixes: set[str]) -> re.Match[str] | None:
    """The groups are the prefix, the number and the suffix. Orbax's manager takes any prefix."""
    if not entry.is_folder:
        match = next(filter(None, (pattern.fullmatch(name) for pattern in _STEP_FILES)), None)
        return match or (_STEP_FOLDER.fullmatch(name) if entry.kind == "dangling" else None)
    if (match := _numbered(name)) and match[1] in orbax_prefixes:
        return match
    match = _STEP_FOLDER.fullmatch(name)
    if match and not re.search(_WORD, match[1]) and _holds_steps(entry):
        return None  # `run-2/checkpoint-500`: one run among several
    return match


def _holds_steps(folder: Entry) -> bool:
    names = listing(folder)
    return "latest" not in names and any(re.match(rf".*{_WORD}[-_=]?\d", name) for name in names)


def listing(entry: Entry) -> dict[str, Entry]:
    try:
        return entry.children
    except OSError:  # which the check of that step reports
        return {}


def _has(entry: Entry, name: str) -> bool:
    return name in listing(entry)


def _under_commit_file_protocol(step: Step) -> Step:
    """On Google Cloud Storage, Orbax takes only the steps that have its marker."""
    if _has(step.entry, "_CHECKPOINT_METADATA") and not _has(step.entry, "commit_success.txt"):
        return step._replace(passed_over="was never committed: it has no commit_success.txt")
    return step


def _check_iteration(folder: Entry, inspection: Inspection, steps: list[Step]) -> None:
    """Megatron does not fall back on another step."""
    pointer = folder.find(_POINTERS[1])
    if pointer is None or not steps[0].entry.name.startswith("iter_"):
        return
    tag = read_pointer(pointer)
    if tag not in {"release", *(str(step.number) for step in steps)}:
        text = f"names the iteration {tag}, which is missing" if tag else "is empty"
        hint = "Restore that folder, or write the number of a good step to this file."
        inspection.fail("bad-metadata", pointer.path, text, hint=hint)


def _with_pick(folder: Entry, steps: list[Step]) -> Run:
    for pointer in _POINTERS:
        tag = read_pointer(folder.find(pointer))
        named = next((s for s in steps if tag in (s.entry.name, str(s.number))), None)
        if named:
            reason = f"is newer than {named.entry.name}, which `{pointer}` names"
            newer = steps[: steps.index(named)]
            steps = [step._replace(passed_over=reason) for step in newer] + steps[len(newer) :]
            return Run(folder, steps, named)
        if tag and pointer == "latest" and re.fullmatch(r"global_step\d+", steps[0].entry.name):
            return Run(folder, steps, None)  # the tag is checked, or missed, with the folder
    return Run(folder, steps, next((step for step in steps if not step.passed_over), None))
