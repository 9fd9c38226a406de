"""Reads the rows that an order wants of one shard, and reports those that cannot be had."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from errdiag._checks.dataset.protocol import ShardOrder
from errdiag._checks.dataset.shard_rows import WHOLE_FILE, first_of
from errdiag._checks.dataset.worker.examiner import Examiner
from errdiag._checks.dataset.worker.session import Session
from errdiag._core.failure import MESSAGE_LIMIT, Failure
from errdiag._core.ranges import IndexSet
from errdiag._core.text import clip, counted
from errdiag._probes.swallowing.catches import CAUGHT
from errdiag._processes.channel import BEAT, POSITION, WARMING_UP
from errdiag._sources.interface import ReadFault, ShardFile, rows_or_faults

_END: Any = object()
_FILE_HINT = "Replace these files, or leave them out. Their rows after the damage were not read."
_ROW_HINT = "Repair or delete these lines. One of them fails its whole file."
_STOPPED_HINT = "This handler ends the epoch at the first such error. Repair the data."


def failure_of(fault: ReadFault, examiner: Examiner) -> Failure:
    failure = examiner.describe(fault.error, "swallowed" if fault.handling else "exception")
    if fault.is_of_the_file and failure.rule != "break-request":
        hint = None if fault.handling else _FILE_HINT
        failure = dataclasses.replace(failure, kind="of a file", hint=hint)
    if fault.message:
        failure = dataclasses.replace(failure, message=clip(fault.message, MESSAGE_LIMIT))
    if fault.message and not fault.is_of_the_file:
        # The frames that parsed the line again are not those that training fails in.
        failure = dataclasses.replace(failure, locations=(), cause=None, hint=_ROW_HINT)
    if fault.handling and fault.cuts_short:  # an error whatever the handler, as by shard
        message = f"the rest of the file cannot be read: {failure.message}"
        return Failure("short-shard", message, kind="unreadable")
    if fault.handling == "stopped":
        failure = dataclasses.replace(failure, severity="error", hint=_STOPPED_HINT)
    return failure


class ShardReader:
    """Iterating gives the number and the content of each row that is to be run."""

    def __init__(
        self,
        session: Session,
        examiner: Examiner,
        shard: ShardFile,
        order: ShardOrder,
        withheld: IndexSet | None,
    ) -> None:
        self._session, self._examiner, self._shard, self._order = session, examiner, shard, order
        self._withheld = withheld
        self.first = first_of(order.shard)
        self.count = 0  # of the rows so far
        self.is_exhausted = False
        self.done: list[int] = []  # the rows that need no running
        self.keys: dict[int, str | None] = {}  # of the rows since the last results
        self.dead: list[int] = []  # those among them that have killed a worker
        self.false_ends: list[Failure] = []

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        order, pulse, first = self._order, self._session.pulse, self.first
        withheld, end = self._withheld, order.wanted.stop
        if withheld is None:
            self._examiner.tally.add_caveats([f"{self._shard.file}, which skip= leaves out."])
        passed_over = (IndexSet(range(end)) - order.wanted) | order.done | (withheld or IndexSet())
        is_plain, has_keys = not passed_over, self._shard.has_keys
        reading, rows = first + WHOLE_FILE, self._rows()
        pulse[WARMING_UP] = 1
        while self.count < end and not self._examiner.stop:
            pulse[POSITION] = reading
            pulse[BEAT] += 1
            row: Any = next(rows, _END)
            pulse[WARMING_UP] = 0
            if CAUGHT:
                self._examiner.note_swallowed(reading)
            if row is _END or (type(row) is ReadFault and row.is_of_the_file):
                if withheld is not None and self.count in order.wanted:
                    self._end(None if row is _END else row)
                self.is_exhausted = True
                return
            number, self.count = self.count, self.count + 1
            if withheld is None:
                continue
            if not is_plain and number in passed_over:
                self._pass_over(number, row)
            elif type(row) is ReadFault:
                self.add(row, first + number)
                self.done.append(first + number)
            else:
                if has_keys:
                    self.keys[first + number] = self._shard.key_of(row)
                yield first + number, row

    def add(self, fault: ReadFault, number: int) -> None:
        failure = failure_of(fault, self._examiner)
        self._examiner.add_exception(fault.error, number, failure=failure)

    def _rows(self) -> Iterator[Any]:
        """Storage and networks falter now and then, so a remote file is opened again."""
        shard, examiner = self._shard, self._examiner
        is_remote = "://" in (shard.file or "") or (shard.file or "").startswith("pipe:")
        attempts, passing = self._session.job.attempts if is_remote else 1, None
        for left in reversed(range(attempts)):
            known = self.count
            for number, row in enumerate(rows_or_faults(shard)):
                has_failed = type(row) is ReadFault and row.is_of_the_file
                if has_failed and left:
                    passing = row.error
                    break
                if has_failed or number >= known:
                    yield row
            else:
                break
        if passing:
            flaky = examiner.describe(passing, "flaky")
            examiner.add_exception(passing, self.first + WHOLE_FILE, failure=flaky)

    def _pass_over(self, number: int, row: Any) -> None:
        if number in self._order.dead and type(row) is not ReadFault:
            self.dead.append(self.first + number)
            self.keys[self.first + number] = self._shard.key_of(row)
        elif self._withheld and number in self._withheld and number in self._order.wanted:
            self._examiner.tally.withheld.add(self.first + number)
            self.done.append(self.first + number)

    def _end(self, fault: ReadFault | None) -> None:
        examiner, file = self._examiner, self.first + WHOLE_FILE
        if fault and self._shard.runs_user_code:
            self.add(ReadFault(fault.error), self.first + self.count)
            self.done.append(self.first + self.count)
            self.count += 1
            ended = f"the generator of {self._shard.file or 'a shard'} ended with that failure"
            if not examiner.stop:
                examiner.add(Failure("stream-ended", ended), file)
        elif fault and self.count:
            # The first row that is lost has a position, and the others are of the file.
            lost = f"after {counted(self.count, 'sample')}, the rest of the file cannot be read"
            self.add(fault, self.first + self.count)
            self.done.append(self.first + self.count)
            self.count += 1
            if not examiner.stop:
                examiner.add(Failure("short-shard", lost, kind="unreadable"), file)
        elif fault:
            self.add(fault, file)
        for failure in self.false_ends[:1] if not fault else ():
            message = f"after {counted(self.count, 'sample')}, {failure.message}"
            examiner.add(dataclasses.replace(failure, message=message), file)
