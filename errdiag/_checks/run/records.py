"""What a job's processes and nodes write down. No record grows with the number of steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from errdiag._core.failure import Failure, Location

PLAN_FILE = "plan"
# Two topics of `ProcessRecord.faults`:
NON_FINITE = "non-finite"
THREAD = "thread"  # an exception that ended a thread other than the main one
SHUFFLED = "shuffled"  # in `shared`, if the order of a loader's dataset may be a random draw


def caught_topic(failure: Failure) -> str:
    """The topic of an exception that the script has caught, one for each class and line."""
    return f"caught {failure.exception_type} {' '.join(map(str, failure.locations[:1]))}"


@dataclass(kw_only=True)
class Plan:
    """What the job's processes are asked to do."""

    directory: str  # errdiag's own, against which paths are shortened
    depth: int  # frames in a location
    steps: int | None = None
    trace_step: int | None = None
    is_trial: bool = False
    error_handling: dict[str, Any] | None = None  # the config, if bad samples are to be skipped
    environment: dict[str, str] = field(default_factory=dict)  # further variables of the command
    ends_at_a_fault: bool = False  # for --trace and --trace-step
    seed: int | None = None  # for generators that the script leaves unseeded
    resumed_from: list[str] | None = None  # what the first start had read, if this is the second


@dataclass(kw_only=True)
class RunFault:
    """A failure of one process, with when it came and on which samples."""

    failure: Failure
    time: float
    step: int | None = None  # those that were completed; None before training began
    samples: list[int] = field(default_factory=list)
    is_pinned: bool = False  # `samples` are the guilty ones, and not just their batch
    count: int = 1
    is_step_known: bool = True  # else `step` is the earliest that it may be


@dataclass(frozen=True)
class CollectiveCall:
    """An entry of torch's flight recorder."""

    group: str
    number: int  # in its group's sequence
    name: str
    sizes: str
    is_done: bool
    locations: tuple[Location, ...] = ()


@dataclass(kw_only=True)
class Look:
    """Where a process was when the job stood still."""

    locations: tuple[Location, ...] = ()
    waits_in: str | None = None  # a call of the distributed library, as its stack shows
    fetches: list[RunFault] = field(default_factory=list)  # the samples that it is waiting for


@dataclass(frozen=True)
class Save:
    """A file or folder that the job began to write."""

    number: int
    path: str
    step: int
    time: float
    is_in_background: bool


@dataclass(kw_only=True)
class ProcessRecord:
    pid: int
    parent: int
    program: str  # a digest of its arguments, which a restart repeats
    started: float
    rank: int | None = None
    world_size: int | None = None
    is_worker: bool = False  # of a data loader
    is_trainer: bool = False  # it has asked for a batch, taken a step or joined a process group
    frameworks: list[str] = field(default_factory=list)
    death: RunFault | None = None
    dead_worker: tuple[int, int] | None = None  # the pid and exit code of one that it died with
    has_said_goodbye: bool = False
    has_signalled: list[int] = field(default_factory=list)  # pids
    faults: dict[str, RunFault] = field(default_factory=dict)  # those that it lived past, by topic
    collectives: list[CollectiveCall] = field(default_factory=list)  # the last few of each group
    saves: list[Save] = field(default_factory=list)  # the last few
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)  # JSON data for the ranks to compare
    resumed_from: list[str] = field(default_factory=list)  # in a trial, the checkpoints it read
    # It has stopped for good and waits to be ended: with the others, or at once if for a reason.
    is_parked: bool = False
    park_reason: str | None = None

    # The watcher fills in the rest.
    steps: int = 0
    batches: int = 0
    backwards: int = 0
    loss: float | None = None
    has_begun: bool = False  # it has asked for a batch or taken a step
    ended: float | None = None
    fatal_signal: int | None = None  # if it left a stack
    last_seen: RunFault | None = None  # what it held, if it went with no goodbye
    look: Look | None = None


@dataclass(kw_only=True)
class Stall:
    """A time without progress, and the faults that it showed."""

    since: float
    faults: list[tuple[int | None, RunFault]]  # each with its rank
    has_passed: bool = False


@dataclass(kw_only=True)
class SaveVerdict:
    path: str
    step: int
    time: float
    errors: list[Failure] = field(default_factory=list)
    unchecked: str | None = None  # why nothing can be said of it

    @property
    def is_good(self) -> bool:
        return not (self.errors or self.unchecked)


@dataclass(kw_only=True)
class NodeRecord:
    """All that one `errdiag run` knows. `--dir` stores it, so add fields with defaults."""

    name: str
    host: str
    command_line: str
    pid: int  # of the command
    started: float
    updated: float
    quiet: float | None = None  # seconds since any progress, while the clock runs
    processes: list[ProcessRecord] = field(default_factory=list)
    stall: Stall | None = None  # the latest
    saves: list[SaveVerdict] = field(default_factory=list)  # the damaged and the latest
    saves_checked: int = 0
    signal: tuple[int, float] | None = None  # the first that was sent to the job, and when
    ended_by: str | None = None  # the flag for which errdiag ended the job
    ended_at: float | None = None
    exit_code: int | None = None  # the command's; negative for a signal
    is_over: bool = False
    is_running: bool = False  # as its reader has found; neither is true of one that was killed
    lines_dropped: int = 0  # from the start of the output that is kept
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def trainers(self) -> list[ProcessRecord]:
        return [process for process in self.processes if process.is_trainer]
