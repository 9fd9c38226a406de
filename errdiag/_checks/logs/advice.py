"""What to do about a failure in a log: its hint, and the errdiag command to run next."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from errdiag._blame.case import Case
from errdiag._blame.events import NextCommand
from errdiag._core.failure import Failure, Location
from errdiag._core.hint import Hint
from errdiag._core.rules import RULES
from errdiag._diagnose.classify import diagnose
from errdiag._diagnose.grouping import specific_hint
from errdiag._diagnose.stacks import display_path, looks_like_library

_LOADS_CHECKPOINT = re.compile(
    r"torch/serialization\.py (?:_?load|_legacy_load)|/safetensors/\S+ load"
    r"|distributed/checkpoint/state_dict_loader|/orbax/\S+ restore"
    r"| load_checkpoint$| load_state_dict$"
)
_CHECKPOINT_PATH = re.compile(
    r"""(?<![^\s'"(])[^\s'"(]{0,300}(?:\.(?:pt|pth|ckpt|safetensors|distcp)\b"""
    r"""|(?:checkpoint|ckpt)[^\s'")/]{0,100}/[^\s'")]{1,200})"""
)
_SHARD = re.compile(r"/(?:[^/]+\.distcp|\.metadata|[^/]+-of-\d+\.\w+)$")
_PLACEHOLDERS = {"scan": "DATASET.py", "check-ckpt": "CHECKPOINT"}
_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__")
_LOADS_DATA = re.compile(r"torch/utils/data/|/grain/|/webdataset/|/datasets/")

_FIX_THE_LINE = "Fix the line shown, or the value that reached it."
_OUTLIVED = Hint("The job went on after this.", "Check whether it needed what this line was doing.")
_OUTSIDE_DATASETS = {
    "FileNotFoundError": "Check the path, and that the file exists on every node.",
    "KeyError": Hint("The key is absent.", "Look for a renamed setting, column or label."),
    "ZeroDivisionError": "Find why the divisor is zero.",
    "TypeError": "Look for a wrong argument, or for a value that is None.",
    "AttributeError": "Look for a value that is None, or for a name that a library has changed.",
    "ValueError": Hint(
        "A value is not what this line expects.", "Find where that value came from."
    ),
}


def next_command(failure: Failure, frames: Sequence[Location]) -> NextCommand | None:
    """The command for a failure whose whole stack is `frames`, if there is one."""
    diagnosis = diagnose(failure.exception_type or "", failure.message)
    if diagnosis.category in ("out_of_memory", "hardware", "network", "timer", "syntax"):
        return None
    if diagnosis.kind == "worker-killed":
        return None
    in_dataset = [
        frame
        for frame in frames
        if frame.function in _DATASET_METHODS and not looks_like_library(frame.file)
    ]
    if in_dataset:
        return NextCommand("scan", display_path(in_dataset[0].file))
    if diagnosis.kind == "checkpoint-damaged" or any(
        _LOADS_CHECKPOINT.search(f"{frame.file} {frame.function}") for frame in frames
    ):
        path = _CHECKPOINT_PATH.search(failure.message[:400])
        return NextCommand("check-ckpt", _SHARD.sub("", path[0]) if path else None)
    if failure.cause and diagnosis.category is None:
        diagnosis = diagnose(failure.cause.exception_type, failure.cause.message)
    is_bad_data = diagnosis.category == "data" and failure.exception_type != "ValueError"
    if is_bad_data or any(_LOADS_DATA.search(frame.file) for frame in frames):
        return NextCommand("scan")
    return None


def hint_for(case: Case, *, is_fatal: bool) -> str:
    hint, command = _hint(case, was_outlived=not is_fatal), case.event.next_command
    if not command or not is_fatal or case.is_victim or hint.runs_errdiag:
        return str(hint)
    advice = _as_advice(command)
    return f"{hint} {advice[0].upper()}{advice[1:]}."


def next_step(root: Case) -> str:
    """What to do about the root cause, as a clause."""
    command = root.event.next_command
    return _as_advice(command) if command else _hint(root, was_outlived=False).next_step


def _hint(case: Case, *, was_outlived: bool) -> Hint:
    failure = case.failure
    general = _general_hint(failure, case.event.next_command, was_outlived)
    default = _FIX_THE_LINE if failure.rule == "exception" else RULES[failure.rule].hint
    return Hint(general or specific_hint(failure) or default)


def _general_hint(failure: Failure, command: NextCommand | None, was_outlived: bool) -> str | None:
    """A hint in place of the exception type's own, which takes the code to be reading a sample."""
    is_general = failure.exception_type in _OUTSIDE_DATASETS
    is_in_dataset = command and command.name == "scan" and (command.target or not is_general)
    if failure.rule != "exception" or failure.hint or is_in_dataset:
        return None
    diagnosis = diagnose(failure.exception_type or "", failure.message)
    if diagnosis.kind and not diagnosis.kind.startswith("errno"):
        return None  # the message is a known one
    if was_outlived and diagnosis.category != "out_of_memory":
        return _OUTLIVED
    return _OUTSIDE_DATASETS.get(failure.exception_type or "")


def command_line(command: NextCommand) -> str:
    """Capitals stand for a target that the log does not tell."""
    return f"errdiag {command.name} {shlex.quote(command.target or _PLACEHOLDERS[command.name])}"


def _as_advice(command: NextCommand) -> str:
    line = command_line(command)
    if command.name == "check-ckpt":
        return f"run `{line}` to see what is wrong with the checkpoint"
    if command.target is None:
        return f"if a sample is to blame, `{line}` lists every bad one"
    return f"run `{line}` to list every bad sample"
