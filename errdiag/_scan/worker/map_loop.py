"""Fetches the samples of a map-style dataset, as the controller deals out their indices."""

from __future__ import annotations

import itertools
import sys
import time
from typing import Any

from errdiag._classify import is_break_request
from errdiag._config.error_handling import backoff_seconds
from errdiag._scan.protocol import POSITION, FetchOrder, Results
from errdiag._scan.worker.debugger import debug_fetch
from errdiag._scan.worker.examiner import REPORT_SECONDS, Examiner
from errdiag._scan.worker.seeding import seed_item
from errdiag._scan.worker.session import Session
from errdiag._scan.worker.target import Target

_NOT_FETCHED = None


def serve_map(session: Session, target: Target, examiner: Examiner) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # as in a DataLoader's workers
    examiner.collect_warnings()
    while True:
        order: FetchOrder = session.receive()
        time.sleep(order.delay)
        if order.under_debugger:
            debug_fetch(session, target.dataset, order.ranges[0].start)
            results = examiner.results([], 0.0)
        else:
            results = _fetch(order, target.dataset, session, examiner)
        results.finished = True
        session.send(results)


def _fetch(order: FetchOrder, dataset: Any, session: Session, examiner: Examiner) -> Results:
    pulse, seed, clock = session.pulse, session.job.config.scan.seed, time.perf_counter
    examine = examiner.examine
    done: list[int] = []
    session.restart_clock()
    started = before = clock()
    deadline = started + REPORT_SECONDS
    for index in itertools.chain.from_iterable(order.ranges):
        pulse[POSITION] = index
        if seed is not None:
            seed_item(seed, index)
        sample, failed = _NOT_FETCHED, None
        try:
            sample = dataset[index]
            examine(index, sample)
        except BaseException as error:
            failed = error
        if failed is not None:  # outside the handler, or each retry would chain to this error
            _retry(failed, sample, index, dataset, session, examiner)
        done.append(index)
        now = clock()
        if now - before > examiner.slow_bar:
            examiner.note_time(index, now - before)
        before = now
        if now > deadline or examiner.is_urgent:
            break
    return examiner.results(done, before - started)


def _retry(
    error: BaseException,
    sample: Any,
    index: int,
    dataset: Any,
    session: Session,
    examiner: Examiner,
) -> None:
    job = session.job
    for failures in range(1, 1 if is_break_request(error) else job.attempts):
        if seconds := backoff_seconds(job.config.error_handling, failures):
            with session.untimed():
                time.sleep(seconds)
        session.restart_clock()
        if job.config.scan.seed is not None:
            seed_item(job.config.scan.seed, index)
        again = _NOT_FETCHED
        try:
            again = dataset[index]
            examiner.examine(index, again)
        except BaseException as next_error:
            error, sample = next_error, again
        else:
            failure = examiner.describe(error, "flaky")
            examiner.add_exception(error, index, failure=failure, sample=sample)
            return
    examiner.add_exception(error, index, sample=sample)
