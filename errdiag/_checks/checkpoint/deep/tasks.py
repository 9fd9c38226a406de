"""Runs one task, a batch of jobs, in a thread or on a Ray node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from errdiag._checks.checkpoint.deep.jobs import Job
from errdiag._checks.checkpoint.deep.reading import Reading, Result, _aligned_buffer, _buffers
from errdiag._checks.checkpoint.faults import Damage, OverLimit
from errdiag._checks.checkpoint.storage.entries import REMOTE_BLOCK, Reader

Task = Sequence[Job]
_ZIP_HEADER = 512  # comes before the data of a record, and is not in the length of its job


def run_task(task: Task, on_read: Callable[[int], None] = lambda count: None) -> Result:
    result = Result()
    if not hasattr(_buffers, "block"):
        _buffers.block = _aligned_buffer()
    for _, group in groupby(task, key=lambda job: job.file.location):
        jobs = list(group)
        try:
            with contextlib.closing(Reader(jobs[0].file, _buffers.block)) as reader:
                _run_jobs(jobs, reader, Reading(reader, result, on_read))
        except (OSError, OverLimit) as error:
            result.errors.append((jobs[0].file.path, error))
    return result


def _run_jobs(jobs: list[Job], reader: Reader, reading: Reading) -> None:
    for batch in _neighbours(jobs):
        length = batch[-1].offset + batch[-1].length - batch[0].offset
        if 0 < length <= REMOTE_BLOCK:
            reader.prefetch(batch[0].offset, length + _ZIP_HEADER)
        for job in batch:
            try:
                job.run(reading)
            except Damage as damage:
                reading.report(damage.with_traceback(None))
    reading.close()


def _neighbours(jobs: list[Job]) -> Iterator[list[Job]]:
    """Batches that one request can fetch, and large jobs on their own."""
    batch: list[Job] = []
    for job in jobs:
        if (
            batch
            and not batch[-1].offset <= job.offset <= batch[0].offset + REMOTE_BLOCK - job.length
        ):
            yield batch
            batch = []
        batch.append(job)
    yield batch
