"""Which failures end a run, so that the steps printed after them had only waited in a buffer."""

from __future__ import annotations

import re
from collections.abc import Sequence

from errdiag._checks.logs.incident import RUN_FAILED, Incident, says_it_gives_up, says_it_goes_on
from errdiag._core.failure import Location
from errdiag._diagnose.stacks import looks_like_library

#: The most that Python holds back of standard output: as a rule, and on any release or disk.
_USUAL_BUFFER = 1 << 14
_LARGEST_BUFFER = 1 << 18

_ENDS_THE_RUN = re.compile(
    rf"(?i){RUN_FAILED}|\b(?:exiting|aborting|shutting down)\W*$|unhandled|uncaught"
    r"|(?<!non-)\bfatal\b(?!: (?:not a git|no names|bad rev|detected dubious|ambiguous arg))"
    r"|(?:error|exception)(?: occurred)? (?:in|during|while) (?:the )?(?:training|main)(?! step)"
)
_TRAINING_LOOP = re.compile(
    r"_?(?:run_|do_|pre|inner_)?(?:train(?:ing)?|fit|finetune)(?:_loop|_model|(?:_one)?_epoch)?"
)
#: Libraries have these names for other things.
_OWN_LOOP = re.compile(r"_?(?:run|loop|main)(?:_(?:loop|worker|epoch|experiment|job))?")
_OVER_BATCHES = re.compile(r"for .*(?:batch|step|epoch|loader).*:")
_IN_A_STEP = re.compile(r"forward|backward|__getitem__|_next_data|\w*(?:step|loss)")
_ABOUT_A_BATCH = re.compile(r"(?i)\b(?:bad|failed|corrupt|processing) (?:batch|sample)\b")
_ASIDE = re.compile(r"(?i)eval|valid|test|sample|save|upload")
_FAULTS_OF_A_STEP = ("out_of_memory", "compute")


def weigh_message(incident: Incident, words: str, level: str | None) -> None:
    """Set the buffers of an incident that was logged with these words."""
    if says_it_goes_on(words):
        return
    if _ENDS_THE_RUN.search(words, 0, 400):
        incident.buffer = _LARGEST_BUFFER
    elif level == "F" or (
        level != "W" and (says_it_gives_up(words) or incident.failure.category in _FAULTS_OF_A_STEP)
    ):
        incident.early_buffer = _USUAL_BUFFER


def weigh_traceback(
    incident: Incident, frames: Sequence[Location], words: str, level: str | None
) -> None:
    """The same for a traceback, whose first frame is the one that caught the exception."""
    weigh_message(incident, words, level)
    if incident.buffer or not frames or level == "W" or says_it_goes_on(words):
        return
    if level != "F" and _ABOUT_A_BATCH.search(words, 0, 400):
        return  # only a handler inside the loop knows of one
    if incident.failure.exception_type in ("ImportError", "ModuleNotFoundError") and not level:
        return  # scripts do without optional packages
    is_in_step = any(_IN_A_STEP.fullmatch(frame.function) for frame in frames)
    # Any helper that shares the log may die in its own `main`.
    is_the_job = is_in_step or level == "E" or frames[0].function != "<module>"
    if level == "F" or _has_left_the_loop(frames, is_the_job=is_the_job):
        incident.buffer = _USUAL_BUFFER
    elif frames[0].function == "main" and is_in_step:
        incident.early_buffer = _USUAL_BUFFER


def _has_left_the_loop(frames: Sequence[Location], *, is_the_job: bool) -> bool:
    for depth, frame in enumerate(frames):
        if _ASIDE.search(frame.function):
            return False
        is_own = is_the_job and not looks_like_library(frame.file)
        is_loop = _TRAINING_LOOP.fullmatch(frame.function) or (
            is_own and _OWN_LOOP.fullmatch(frame.function)
        )
        if (depth and is_loop) or (is_own and _OVER_BATCHES.match(frame.source or "")):
            return True
    return False
