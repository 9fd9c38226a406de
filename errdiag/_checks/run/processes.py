"""Reads what the job's processes on this node have written to the scratch folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import time
from dataclasses import replace

import psutil

from errdiag._checks.run import pulse as slots
from errdiag._checks.run.curves import read_curves
from errdiag._checks.run.pulse import Pulse
from errdiag._checks.run.records import ProcessRecord, RunFault
from errdiag._core.failure import Failure
from errdiag._core.picture_details import Gauge, Series
from errdiag._diagnose.stack_text import Dump
from errdiag._diagnose.stacks import choose_locations, display_path
from errdiag._processes import tree

_MOST_ENDED = 256
_CLOCK_SLACK = 2.0
_FATAL = re.compile(r"Fatal Python error: (.*)")
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}


class Watched:
    """One living process."""

    def __init__(self, stem: str, since: float) -> None:
        self._stem = stem
        self.pulse = Pulse(f"{stem}.pulse")
        self._version = -1
        self._place = (0, slots.NONE)
        self.record = self._read()
        self.system: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.record.pid)
            # The pid may be another's by now, or one of a container.
            if since - _CLOCK_SLACK <= process.create_time() <= self.record.started + _CLOCK_SLACK:
                self.system = process

    def _read(self) -> ProcessRecord:
        self._version = self.pulse.slots[slots.RECORD]
        with open(f"{self._stem}.record", "rb") as file:
            record: ProcessRecord = pickle.load(file)  # the folder is ours alone
        return record

    def refresh(self) -> bool:
        """Whether there is more news than a counter's."""
        numbers = self.pulse.slots
        if has_news := numbers[slots.RECORD] != self._version:
            look, self.record = self.record.look, self._read()
            self.record.look = look
        record = self.record
        record.steps, record.batches = numbers[slots.STEPS], numbers[slots.BATCHES]
        record.backwards, record.loss = numbers[slots.BACKWARDS], self.pulse.loss
        record.has_begun = record.is_trainer and numbers[slots.PROGRESS] > 0
        return has_news

    def has_moved(self) -> bool:
        numbers, before = self.pulse.slots, self._place
        self._place = (numbers[slots.PROGRESS], numbers[slots.SAMPLE])
        return self._place != before

    def has_dumped(self) -> bool:
        return os.path.getsize(f"{self._stem}.stacks") > 0

    def take_dump(self) -> str:
        """What faulthandler has written since the last call."""
        with open(f"{self._stem}.stacks", "r+", encoding="ascii", errors="replace") as file:
            text = file.read(1 << 20)
            if text and not _FATAL.search(text):
                file.truncate(0)
        return text

    def holding(self, failure: Failure) -> RunFault:
        """`failure`, with the samples that the process has in hand."""
        numbers, record = self.pulse.slots, self.record
        index, is_fetching = numbers[slots.SAMPLE], numbers[slots.FETCHING]
        is_idle = not is_fetching and (record.is_worker or numbers[slots.WAITING])
        if is_fetching:
            path = display_path(self.pulse.file) or None
            failure = replace(failure, phase="data", path=path)
        return RunFault(
            failure=failure,
            time=time.time(),
            step=record.steps if record.has_begun else None,
            samples=[index] if index != slots.NONE else [] if is_idle else self.pulse.batch,
            is_pinned=index != slots.NONE,
        )

    def held_by_threads(self, failure: Failure, dump: Dump, depth: int) -> dict[int, RunFault]:
        """`failure` for each thread that has a sample in hand, as those of Grain do."""
        faults = {}
        for thread, index in self.pulse.hands.items():
            locations = choose_locations(dump.by_id.get(thread, ()), depth)
            fault = self.holding(replace(failure, locations=locations, phase="data"))
            faults[thread] = replace(fault, samples=[index], is_pinned=True)
        return faults

    def close(self, depth: int) -> ProcessRecord:
        """Its last record, with its stack if it crashed."""
        self.refresh()
        record = self.record
        record.ended = time.time()
        text = self.take_dump()
        stack, dump = [], Dump()
        if fatal := _FATAL.search(text):
            record.fatal_signal = int(_SIGNALS.get(fatal[1], signal.SIGABRT))
            dump = Dump.of(text[fatal.end() :])
            stack = dump.current or next(reversed(dump.threads), [])
        if not record.has_said_goodbye or self.pulse.slots[slots.FETCHING]:
            failure = Failure("crash", "", locations=choose_locations(stack, depth))
            record.last_seen = self.holding(failure)
            held = self.held_by_threads(failure, dump, depth)
            if crashed := [f for t, f in held.items() if fatal and dump.by_id.get(t) is stack]:
                record.last_seen = crashed[0]
            elif held and record.is_worker and not fatal:  # killed: any of them may be the cause
                samples = sorted(index for fault in held.values() for index in fault.samples)
                first = next(iter(held.values()))
                record.last_seen = replace(first, samples=samples, is_pinned=len(held) == 1)
        for suffix in ("record", "pulse", "stacks"):
            with contextlib.suppress(OSError):
                os.remove(f"{self._stem}.{suffix}")
        return record


class Processes:
    def __init__(self, folder: str, depth: int, *, since: float) -> None:
        self._folder, self._depth, self._since = folder, depth, since
        self._living: dict[str, Watched] = {}
        self._ended: list[ProcessRecord] = []

    @property
    def living(self) -> list[Watched]:
        return list(self._living.values())

    @property
    def training(self) -> list[Watched]:
        """The trainers that are neither dying nor done."""
        records = ((watched, watched.record) for watched in self.living)
        return [w for w, record in records if record.is_trainer and not record.has_said_goodbye]

    def records(self) -> list[ProcessRecord]:
        """Those that a verdict may need. A healthy loader worker's is none."""
        living = (watched.record for watched in self.living)
        return [*self._ended, *(r for r in living if not r.is_worker or _tells(r))]

    def curves(self, trainers: list[ProcessRecord]) -> dict[Gauge, Series]:
        return read_curves(self._folder, trainers)

    def have_moved(self) -> bool:
        """Whether any has got further since the last call. To end is not to."""
        return sum(watched.has_moved() for watched in self.living) > 0

    def refresh(self) -> bool:
        """Whether there is more news than a counter's."""
        has_news = False
        for name in sorted(os.listdir(self._folder)):
            stem, suffix = os.path.splitext(name)
            if suffix == ".record" and stem not in self._living:
                with contextlib.suppress(OSError, ValueError):  # its disk was full
                    self._living[stem] = Watched(os.path.join(self._folder, stem), self._since)
                    has_news = True
        newest = {watched.record.pid: watched for watched in self.living}
        for stem, watched in list(self._living.items()):
            has_news |= watched.refresh()
            was_replaced = newest[watched.record.pid] is not watched  # by an exec
            if was_replaced or not (watched.system and tree.is_alive(watched.system)):
                record, has_news = self._living.pop(stem).close(self._depth), True
                record.has_said_goodbye |= was_replaced
                self._keep(record)
        return has_news

    def _keep(self, record: ProcessRecord) -> None:
        if record.is_trainer or _tells(record):
            self._ended.append(record)
        if len(self._ended) > _MOST_ENDED:
            spare = min(self._ended, key=lambda r: (r.is_trainer, bool(r.death or r.faults)))
            self._ended.remove(spare)


def _tells(record: ProcessRecord) -> bool:
    was_reading = record.last_seen and record.last_seen.failure.phase == "data"
    has_failed = record.death or record.fatal_signal or was_reading
    has_said = record.faults or record.has_signalled or record.not_checked or record.is_parked
    return bool(has_failed or has_said or (record.frameworks and not record.is_worker))
