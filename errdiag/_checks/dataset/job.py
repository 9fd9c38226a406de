"""What a worker is told to load, and what it says it has found there."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from errdiag._core.files import StrPath
from errdiag._core.report import Refusal
from errdiag._settings import Config
from errdiag._settings.error_handling import SCANNING_VARIABLE

Style = Literal["map", "stream", "shards", "loader", "steps"]


@dataclass(frozen=True)
class Job:
    target: str  # file.py[:NAME] or package.module[:NAME]; or a command, as a shell would quote it
    config: Config
    directory: str  # the working directory
    import_paths: tuple[str, ...] = ()  # the caller's, searched last
    debug: bool = False
    find_step: bool = True
    digests_data: bool = False  # whether to digest the data files that loading reads
    is_command: bool = False
    dataset: str | None = None  # which of several; None for the first
    may_fork: bool = True  # also where a fork has only been tried, and is not known to be safe
    started: float = field(default_factory=time.time)

    def environment(self) -> dict[str, str]:
        """That of its workers."""
        defaults = {
            # `list(set(files))` must come out in the same order in every worker.
            "PYTHONHASHSEED": str((self.config.scan.seed or 0) % (1 << 32)),
            # By default each process that touches JAX reserves three quarters of a GPU's memory.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            # glibc would hand each image's buffers back to the kernel, and fault them in again.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
            # Larger ones, such as a step's activations, then come back 2 MiB at a time.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        }
        return {**defaults, **os.environ, SCANNING_VARIABLE: "1"}

    def for_target(self, info: TargetInfo) -> Job:
        """Samples must stack if their loader would stack them."""
        if self.config.scan.batch_size or not info.stacked_by:
            return self
        scan = replace(self.config.scan, batch_size=info.stacked_by)
        return replace(self, config=replace(self.config, scan=scan))

    @property
    def attempts(self) -> int:
        """How often a map-style sample is tried."""
        handling = self.config.error_handling
        if not handling.enabled or self.debug:
            return 1
        return min(1 + self.config.scan.retries, handling.maximum_exceptions)

    @property
    def stops_at_first_failure(self) -> bool:
        return self.debug or not self.config.error_handling.enabled

    @property
    def first_failure_reason(self) -> str:
        why = "--pdb" if self.debug else "error_handling.enabled is false, which"
        return f"{why} ends the scan at its first failure"


@dataclass(frozen=True)
class TargetInfo:
    name: str  # with the NAME that was chosen
    style: Style
    length: int | None
    source_digest: str
    can_split: bool = False  # a stream that torch's workers could share out
    has_sample_indices: bool = False  # batches or steps whose samples are known
    sample_count: int | None = None  # the length of the dataset that an index list refers to
    steps_read_a_stream: bool = False
    length_slack: int = 0  # by how much the count of items may honestly differ from `length`
    dataset: str | None = None  # its name, among those of a command or among splits
    whole: str | None = None  # the command, or the target that has those splits
    is_command: bool = False
    stacked_by: int | None = None  # the size of the batches that its loader makes by stacking
    is_collated: bool = False  # by its loader's own function, which the scan runs
    is_shuffled: bool = False
    is_endless: bool = False
    is_reordered: bool = False  # a stream whose order is another in each process
    shards: Sequence[str | None] = ()  # the file of each, for a stream that is read by its shards
    shard_lengths: Sequence[int] = ()  # if they are known without reading
    shard_width: int = 1  # the most rows that its pipeline takes at a time
    window: tuple[int, int] | None = None  # the positions that it keeps, if not all

    @property
    def is_indexed(self) -> bool:
        """Whether any item can be fetched without reading those before it."""
        return self.style == "map" or (self.style == "steps" and not self.steps_read_a_stream)

    @property
    def unit(self) -> str:
        return {"loader": "batch", "steps": "step"}.get(self.style, "sample")


def no_such_dataset(name: str, holder: str, names: Collection[str]) -> Refusal:
    if not names:
        return Refusal(f"--dataset chooses among several, and {holder} is one", "Leave it out.")
    return Refusal(f"{holder} has no dataset {name!r}", f"It has {', '.join(names)}.")


def beside(path: StrPath, dataset: str) -> str:
    """The file of one of several datasets: `bad.val.txt` for `bad.txt`."""
    stem, suffix = os.path.splitext(os.fspath(path))
    return f"{stem}.{dataset.replace(os.sep, '_')}{suffix}"


def split_target(target: str) -> tuple[str, str | None]:
    """The file or module, and the name after the colon."""
    place, colon, name = target.rpartition(":")
    if not colon or "/" in name or name.endswith(".py"):
        return target, None
    return place, name or None
