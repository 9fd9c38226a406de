"""Finds the steps in a run folder, and puts them in the order in which a resume takes them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from errdiag._checks.checkpoint.formats import FORMATS, READABLE
from errdiag._checks.checkpoint.formats.interface import FormatModule, Run, Step
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage.entries import Entry, has_match

_UNFINISHED = rf"(.+{READABLE}|(?:step|checkpoint)[-_]\d+)"
_UNFINISHED += r"[._-](?:tmp|temp|part|partial|incomplete|crdownload)"
TEMPORARY = "|".join([*(row.temporary for row in FORMATS), _UNFINISHED])
# Only these words number steps: `text_encoder_2` and `rank_1` are parts, which must all be whole.
_WORD = r"(?i:steps?|checkpoint|ckpt|chkpt|iter|iteration|epoch|update|snapshot)"
_NUMBER = r"(\d{1,18})"
_NUMBERED = rf"(.*?){_NUMBER}()"
_STEP_FOLDER = rf"((?:.*{_WORD}|run)[-_=]?|){_NUMBER}()"
_STEP_FILES = [
    *dict.fromkeys(row.step_files.format(number=_NUMBER, suffix=READABLE) for row in FORMATS),
    rf"((?:.*{_WORD})[-_=]?){_NUMBER}({READABLE})",
]


def find_runs(folder: Entry, inspection: Inspection) -> Iterator[Run]:
    """Yields a run for each series of names, as `epoch_3` and `step_900` have no common order."""
    names = {entry: _final_name(entry.name) for entry in inspection.unclaimed(folder)}
    found = ((e, re.fullmatch(_NUMBERED, name)) for e, name in names.items() if e.is_folder)
    numbered = {entry: match[1] for entry, match in found if match}
    sure = {e for module in _modules(folder, numbered, "steps") for e in module.steps(numbered)}
    series: dict[tuple[str, str], list[Step]] = {}
    for entry, name in names.items():
        if match := re.fullmatch(_NUMBERED, name) if entry in sure else _match_step(entry, name):
            reason = "was never committed: it still has its temporary name"
            step = Step(entry, int(match[2]), reason if name != entry.name else None)
            series.setdefault((match[1], match[3]), []).append(step)
    for steps in series.values():
        run = Run(folder, sorted(steps, key=lambda s: (s.number, s.entry.name), reverse=True))
        for module in _modules(folder, [step.entry for step in steps], "resume"):
            run = module.resume(run, inspection) if run.steps else run
        if run.steps:
            yield run


def read_pointer(file: Entry | None) -> str | None:
    """The name or number of a step, from a file that holds nothing else."""
    if file is None or file.kind != "file":
        return None
    return file.read(0, 256).decode("utf-8", "replace").strip()


def follow_pointer(run: Run, pointer: Entry) -> Run:
    """Picks the step that `pointer` names, if there is one and no other file has picked."""
    tag = read_pointer(pointer)
    named = next((step for step in run.steps if tag in (step.entry.name, str(step.number))), None)
    if run.tag or named is None:
        return run
    reason = f"is newer than {named.entry.name}, which `{pointer.name}` names"
    newer = [step._replace(passed_over=reason) for step in run.steps[: run.steps.index(named)]]
    return run._replace(steps=newer + run.steps[len(newer) :], tag=named.entry.name)


def _modules(folder: Entry, steps: Collection[Entry], function: str) -> list[FormatModule]:
    """The modules that have `function`, of the formats that marked `folder` or one of `steps`."""
    names = {*folder.children, *(f"*/{name}" for step in steps for name in step.listing)}
    modules = (row.load() for row in FORMATS if steps and has_match(row.run_markers, names))
    return [module for module in modules if hasattr(module, function)]


def _final_name(name: str) -> str:
    match = re.fullmatch(TEMPORARY, name)
    return "".join(match.groups("")) if match else name


def _match_step(entry: Entry, name: str) -> re.Match[str] | None:
    """The prefix, number and suffix of a name that is a step's by common habit."""
    if not entry.is_folder:
        patterns = [*_STEP_FILES, _STEP_FOLDER] if entry.kind == "dangling" else _STEP_FILES
        return next(filter(None, (re.fullmatch(pattern, name) for pattern in patterns)), None)
    match = re.fullmatch(_STEP_FOLDER, name)
    is_vague = match and not re.search(_WORD, match[1])
    # `run-2/checkpoint-500` is one run among several.
    return None if is_vague and has_match(rf".*{_WORD}[-_=]?\d.*", entry.listing) else match
