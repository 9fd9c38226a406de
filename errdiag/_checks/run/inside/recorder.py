"""One process's account of itself, which every hook writes to."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

from errdiag._checks.run.pulse import PROGRESS, RECORD, Pulse
from errdiag._checks.run.records import Plan, ProcessRecord, RunFault
from errdiag._probes.patching import Hooks
from errdiag._processes.channel import DUMP_SIGNAL

_MOST_FAULTS = 50
_MOST_SENTENCES = 20
#: The variables with a process's rank and the number of ranks, and one that only a rank has.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_RANK", "PMI_SIZE", "PMI_RANK"),
)


class Recorder:
    """A forked child starts afresh, and makes no file until it has something to say."""

    def __init__(self, folder: str, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self.on_fork: list[Callable[[], None]] = []  # to forget what was the parent's
        self.on_training: list[Callable[[], None]] = []  # once it proves to be a trainer
        self.on_flush: list[Callable[[], None]] = []  # to look at all that is held back
        self.stacks: int | None = None  # the descriptor of the file for dumps
        self._listeners: dict[str, list[Callable[..., Any]]] = {}
        self._has_the_crashes = not faulthandler.is_enabled()  # else the job prints its own
        self._begin()
        os.register_at_fork(after_in_child=self._forked)

    def _begin(self) -> None:
        program = zlib.crc32(ascii(sys.orig_argv).encode())
        self.record = ProcessRecord(
            pid=os.getpid(), parent=os.getppid(), program=f"{program:08x}", started=time.time()
        )
        for rank, size, sign in _LAUNCHERS:
            if sign in os.environ and os.environ.get(rank, "").isdigit():
                with contextlib.suppress(KeyError, ValueError):
                    self.record.rank = int(os.environ[rank])
                    self.record.world_size = int(os.environ[size])
                break
        self.pulse = Pulse()
        self._lock = _thread.RLock()

    def _forked(self) -> None:
        if self.stacks is not None:  # its dumps must not pass for the parent's
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stacks, inheritable=False)
        self.stacks, frameworks = None, self.record.frameworks
        self._begin()
        self.record.frameworks = frameworks
        for forget in self.on_fork:
            forget()

    def hooks(self, subject: str) -> Hooks:
        """Hooks whose fault puts `subject` under `not_checked`."""

        def on_fault(error: Exception) -> None:
            self.not_checked(f"{subject}, as errdiag's hook failed ({error!r:.200}).")

        return Hooks(on_fault)

    def listen(self, event: str, listener: Callable[..., Any]) -> None:
        """Call `listener` with the arguments of each audit event of that name."""
        listeners = self._listeners

        def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in listeners:
                for each in listeners[event]:
                    each(*arguments)

        if not listeners:
            sys.addaudithook(on_audit)
        listeners.setdefault(event, []).append(listener)

    def check_in(self) -> None:
        """Make this process known to the watcher."""
        if self.stacks is not None:
            return
        with contextlib.suppress(OSError, ValueError):  # the watcher is gone, or the disk is full
            self.stacks = os.open(self._path("stacks"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            self.pulse = Pulse(self._path("pulse"), create=True)
            faulthandler.register(DUMP_SIGNAL, self.stacks)
            if self._has_the_crashes:
                self.take_the_crashes()
            self.write()

    def take_the_crashes(self) -> None:
        """Have a fatal signal leave its stack with us. Earlier handlers still run after that."""
        if self.stacks is not None:
            faulthandler.disable()
            faulthandler.enable(self.stacks)

    def write(self) -> None:
        """Publish `record` as it is now."""
        self.check_in()
        with self._lock, contextlib.suppress(OSError):
            data, path = pickle.dumps(self.record, protocol=4), self._path("record")
            with open(f"{path}.new", "wb") as file:
                file.write(data)
            os.replace(f"{path}.new", path)
            self.pulse.slots[RECORD] += 1

    def train(self) -> None:
        """Note that this process is one of those that train."""
        if not (self.record.is_trainer or self.record.is_worker):
            self.record.is_trainer = True
            self.write()
            for begin in self.on_training:
                begin()

    @property
    def is_training(self) -> bool:
        """False as well once the interpreter is being taken down, when no global is safe to use."""
        return self.record.is_trainer and not self.record.has_said_goodbye

    def progress(self) -> None:
        """Restart the clocks. A process that goes on has not died of what it last raised."""
        if not self.record.is_trainer:
            self.train()
        self.pulse.slots[PROGRESS] += 1
        if self.record.death:
            self.record.death = self.record.dead_worker = None
            self.write()

    def flush(self) -> None:
        for flush in self.on_flush:
            flush()

    def add_fault(self, topic: str, fault: RunFault) -> None:
        """Record `fault`, in place of any earlier one of that topic."""
        if topic in self.record.faults or len(self.record.faults) < _MOST_FAULTS:
            self.record.faults[topic] = fault
            self.write()

    def not_checked(self, sentence: str) -> None:
        self._say(self.record.not_checked, sentence)

    def note(self, sentence: str) -> None:
        self._say(self.record.notes, sentence)

    def _say(self, sentences: list[str], sentence: str) -> None:
        if sentence not in sentences and len(sentences) < _MOST_SENTENCES:
            sentences.append(sentence)
            self.write()

    def park(self, reason: str | None = None) -> NoReturn:
        """Stop for good, and wait to be killed, so that none of the script's clean-up runs.

        The job is ended once all of its ranks have parked, or at once if there is a `reason`.
        """
        self.flush()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.record.is_parked, self.record.park_reason = True, reason
        self.write()
        while os.path.isdir(self.folder):
            with contextlib.suppress(BaseException):  # from a signal handler
                time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
        raise AssertionError

    def _path(self, suffix: str) -> str:
        return os.path.join(self.folder, f"{self.record.pid}-{self.record.started:f}.{suffix}")
