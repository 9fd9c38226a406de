"""Feeds the dataset to the train step, in order."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from errdiag._failure import Failure
from errdiag._scan.protocol import IN_STEP, POSITION, ReadOrder, StepRecord
from errdiag._scan.selection import Selection
from errdiag._scan.steps.contract import StepOutcome
from errdiag._scan.steps.runner import StepRunner
from errdiag._scan.worker.batching import collate
from errdiag._scan.worker.examiner import Examiner
from errdiag._scan.worker.seeding import seed_item
from errdiag._scan.worker.session import Session
from errdiag._scan.worker.stream_reader import Item, StreamReader
from errdiag._scan.worker.target import Target


class StepLoop:
    """Made while loading, so that a failing `init_state` is a target that does not load."""

    def __init__(self, session: Session, target: Target, examiner: Examiner) -> None:
        assert target.step is not None
        self._session = session
        self._target = target
        self._examiner = examiner
        self._settings = session.job.config.scan
        self._reader = StreamReader(session, target.dataset, target.data_length)
        self._runner = StepRunner(
            target.step, target.init, target.module, session.job.config, session
        )

    def serve(self) -> None:
        session, examiner = self._session, self._examiner
        order: ReadOrder = session.receive()
        batches = self._from_map if self._target.data_style == "map" else self._from_stream
        for index, batch, error in batches(Selection(order.selection), order.start):
            outcome = self._run(index, batch) if error is None else self._blame_input(index, error)
            record = StepRecord(
                index,
                outcome.loss,
                outcome.seconds,
                outcome.compile_seconds,
                bool(examiner.touched),
            )
            results = examiner.results([index], outcome.seconds)
            results.step, results.caveats = record, self._runner.caveats()
            results.poisoned = outcome.poisoned
            session.send(results)
            if results.poisoned or examiner.stop:
                return
            del outcome  # an exception's frames hold on to device memory
        if ending := self._reader.ending():
            examiner.tally.groups.add(ending)
        results = examiner.results([], 0.0)
        results.finished, results.exhausted = True, self._reader.exhausted
        session.send(results)

    def _run(self, index: int, batch: object) -> StepOutcome:
        examiner, pulse = self._examiner, self._session.pulse
        pulse[POSITION], pulse[IN_STEP] = index, 1
        self._session.restart_clock()
        examiner.run_checks(index, batch)
        outcome = self._runner.run(index, batch)
        pulse[IN_STEP] = 0
        for failure in outcome.failures:
            if outcome.exception is not None and failure.exception_type is not None:
                examiner.add_exception(outcome.exception, index, failure=failure)
            else:
                examiner.add_fault(failure, index, batch)
        return outcome

    def _blame_input(self, index: int, error: BaseException) -> StepOutcome:
        failure: Failure = dataclasses.replace(self._examiner.describe(error), phase="input")
        self._examiner.add_exception(error, index, failure=failure)
        return StepOutcome()

    def _from_map(self, selection: Selection, start: int) -> Iterator[Item]:
        dataset, length = self._target.dataset, self._target.data_length or 0
        size = self._settings.batch_size
        for index in range(start, selection.end or self._target.info.length or 0):
            if index not in selection:
                continue
            self._session.pulse[POSITION] = index
            if self._settings.seed is not None:
                seed_item(self._settings.seed, index)
            batch, failed = None, None
            try:
                if size is None:
                    batch = dataset[index]
                else:
                    members = range(index * size, min((index + 1) * size, length))
                    batch = collate([dataset[member] for member in members])
            except BaseException as error:
                failed = error
            yield index, batch, failed

    def _from_stream(self, selection: Selection, start: int) -> Iterator[Item]:
        size = self._settings.batch_size
        items = self._reader.read(selection.end and selection.end * (size or 1))
        for index in itertools.count():
            members = list(itertools.islice(items, size or 1))
            if not members:
                return
            if index < start or index not in selection:
                continue
            batch = members[0][1]
            failed = next((error for _, _, error in members if error is not None), None)
            if failed is None and size is not None:
                try:
                    batch = collate([item for _, item, _ in members])
                except Exception as error:
                    failed = error
            yield index, batch, failed
