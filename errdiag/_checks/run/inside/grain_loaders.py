"""Watches Grain's pipelines: which samples each batch has, and which one a failure comes from."""

from __future__ import annotations

import os
import sys
import time
import traceback
from dataclasses import replace
from types import FrameType
from typing import Any

from errdiag._checks.run.inside.batches import BatchSource
from errdiag._checks.run.inside.grain_trails import DATASETS, Blame, Read, Trails, indices_of
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.pulse import FETCHING, NONE, SAMPLE, WAITING
from errdiag._checks.run.records import RunFault
from errdiag._core.failure import Failure, Location
from errdiag._diagnose.stacks import choose_locations, display_path, is_user_file

_MOST_SOURCES = 64
_PICKLED = "<dynamic-code>"


def install(parts: Parts) -> None:
    """Called once Grain's module of datasets is imported."""
    GrainLoaders(parts)


class GrainLoaders:
    """Inside PyTorch's DataLoader, which delivers the batches itself, it only names a sample."""

    def __init__(self, parts: Parts) -> None:
        self._recorder, self._steps, self._deaths = parts.recorder, parts.steps, parts.deaths
        hooks = parts.recorder.hooks("The samples of Grain's batches")
        self._sources: dict[tuple[str, int], BatchSource] = {}
        self._files: dict[tuple[str, int | None], str] = {}  # of the code that workers were sent
        self._last: BatchSource | None = None
        self._dead_worker: tuple[int, int] | None = None
        self._trails = Trails(parts.recorder, hooks, self._ask, self._answer)
        if parts.recorder.plan.error_handling is not None:
            from errdiag._checks.run.inside.grain_skipping import GrainSkipping

            self._trails.outer = GrainSkipping(parts, self._trails, self._describe).surviving
        hooks.guarded(self._trails.install)(sys.modules[f"{DATASETS}.dataset"])
        parts.deaths.explainers.insert(0, hooks.guarded(self._explain))
        parts.recorder.listen("open", hooks.guarded(self._on_open))

        def watch_workers(module: Any) -> None:
            iterator = module.ProcessPrefetchDatasetIterator
            hooks.around(iterator, "_process_failed", after=self._on_worker_check)
            pickler = sys.modules["cloudpickle"].CloudPickler
            hooks.around(pickler, "_dynamic_function_reduce", before=on_function)

        def on_function(_: Any, function: Any) -> None:
            code = function.__code__
            self._files |= {(code.co_name, line): code.co_filename for *_, line in code.co_lines()}

        hooks.when_imported(f"{DATASETS}.transformations.process_prefetch", watch_workers)

    def _is_the_trainers(self) -> bool:
        return not (self._recorder.pulse.slots[FETCHING] or self._recorder.record.is_worker)

    def _ask(self, stage: Any) -> None:
        # One look-up in a dataset starts no clock.
        if self._is_the_trainers() and (hasattr(stage, "__next__") or self._steps.count):
            self._recorder.progress()
            self._recorder.pulse.slots[WAITING] = 1
            if not self._steps.site:
                self._steps.mark_loop()

    def _answer(self, stage: Any, reads: list[Read], outcome: Any) -> None:
        pulse = self._recorder.pulse
        if not self._is_the_trainers():
            indices = indices_of(getattr(outcome, "errdiag_blame", Blame([], None)).reads)
            if len(indices) == 1 and pulse.slots[SAMPLE] == NONE:
                pulse.take_up(indices[0])
            return
        pulse.slots[WAITING] = 0
        if isinstance(outcome, StopIteration) and self._last:
            self._last.end_pass()
            pulse.batch = ()
        elif not isinstance(outcome, BaseException) and len(reads) > (
            not hasattr(stage, "__next__")
        ):
            self._last = self._source_of(reads[0])
            if not (indices := indices_of(reads)):
                self._recorder.not_checked(
                    "Which samples a step had: its Grain pipeline mixes sources, or holds samples "
                    "back to pack or shuffle them."
                )
            self._steps.batches.deliver(self._last, indices, outcome)

    def _source_of(self, read: Read) -> BatchSource:
        key = read.source, read.size
        if key not in self._sources:
            if len(self._sources) >= _MOST_SOURCES:
                self._sources.clear()
            self._sources[key] = BatchSource(read.source or "a Grain pipeline")
        return self._sources[key]

    def _on_open(self, path: Any, mode: Any, flags: int) -> None:
        thread = self._trails.thread
        if thread.stages and isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            is_read = not flags & (os.O_WRONLY | os.O_RDWR)
            if is_read and not name.endswith((".py", ".pyc")) and is_user_file(name):
                thread.file = name

    def _on_worker_check(self, has_failed: bool, iterator: Any) -> None:
        if has_failed and not self._dead_worker:
            self._dead_worker = iterator._prefetch_process.pid, iterator._prefetch_process.exitcode

    def _place(self, frame: FrameType, line: int) -> Location:
        """cloudpickle leaves the file out of a function of the script, but not of its globals."""
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if file == _PICKLED:
            file = self._files.get((name, line)) or frame.f_globals.get("__file__") or file
        return Location(file, line or 0, name)

    def _describe(self, error: Exception) -> Failure:
        stack = [self._place(*entry) for entry in traceback.walk_tb(error.__traceback__)][::-1]
        locations = choose_locations(stack, self._recorder.plan.depth)
        return replace(self._deaths.describe(error), locations=locations)

    def _explain(self, chain: list[BaseException]) -> RunFault | None:
        """The fault of the pipeline that this process is dying of, if it is."""
        error = next((e for e in chain if hasattr(e, "errdiag_blame")), None)
        if not isinstance(error, Exception) or not self._is_the_trainers():
            return None
        if self._dead_worker:
            self._recorder.record.dead_worker = self._dead_worker
            return None
        reads, file = vars(error)["errdiag_blame"]
        indices, failure = indices_of(reads), self._describe(error)
        context = {**failure.context, "dataset": reads[0].source} if indices else failure.context
        path = display_path(file) if file and len(indices) == 1 else None
        return RunFault(
            failure=replace(failure, phase="data", context=context, path=path),
            time=time.time(),
            samples=indices,
            is_pinned=len(indices) == 1,
        )
