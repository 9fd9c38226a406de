"""Watches PyTorch's DataLoader: which samples each batch has, and which one is being read."""

from __future__ import annotations

import operator
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from errdiag._checks.run.inside.batches import BatchSource
from errdiag._checks.run.inside.deaths import Deaths
from errdiag._checks.run.inside.narrowing import Fetch, guilty_sample
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.splits import beneath_subsets, looks_shuffled
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.pulse import FETCHING, NONE, PROGRESS, SAMPLE, WAITING, Pulse
from errdiag._checks.run.records import SHUFFLED, RunFault
from errdiag._diagnose.stacks import is_user_file

_DYING_SECONDS = 0.5
_MOST_WORKERS = 256


@dataclass
class _Pass:
    """One iterator of a loader."""

    source: BatchSource
    iterator: Callable[[], Any]  # a weak reference
    is_map: bool
    drawn: dict[int, Sequence[int]] = field(default_factory=dict)  # by the number of the task


class Marking(list[Any]):
    """A batch's keys, which note each one as the dataset comes to it."""

    pulse: Pulse
    indices: Sequence[int]

    def __iter__(self) -> Iterator[Any]:
        take_up = self.pulse.take_up
        for key, index in zip(super().__iter__(), self.indices, strict=False):
            take_up(index)
            yield key
        take_up(NONE)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class TorchLoaders:
    def __init__(self, recorder: Recorder, steps: Steps, deaths: Deaths) -> None:
        self._recorder, self._steps, self._deaths = recorder, steps, deaths
        self._hooks = hooks = recorder.hooks("The samples of each batch")
        self._sources: weakref.WeakKeyDictionary[Any, BatchSource] = weakref.WeakKeyDictionary()
        self._passes: dict[int, _Pass] = {}  # by the iterator's id
        self._note_order = recorder.hooks("Whether a split is random").guarded(self._on_dataset)
        self._begin()
        recorder.on_fork.append(self._begin)
        deaths.explainers.append(hooks.guarded(self._explain))
        deaths.on_goodbye.append(hooks.guarded(self._on_goodbye))
        hooks.guarded(self._install)()

    def _begin(self) -> None:
        self._fault: RunFault | None = None  # of the last fetch, here or in a worker
        self._failed: tuple[int, Fetch] | None = None  # the id of its exception here
        self._failed_in = 0  # that step
        self._outlives_failures = False
        self._workers: list[Any] = []
        self._drawn: tuple[Any, Sequence[int]] = (None, ())  # the last keys, and as indices
        self._fetches = 0  # a dataset may read from a loader of its own

    def _install(self) -> None:
        around = self._hooks.around
        base = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
        around(base, "__init__", after=self._on_iterator)
        around(base, "_reset", before=self._on_reset)
        around(base, "_next_index", after=self._on_drawn)
        around(base, "__next__", before=self._ask, after=self._deliver, failed=self._on_no_batch)
        utils = sys.modules["torch.utils.data._utils"]
        ends = {"after": self._after_fetch, "failed": self._on_failed_fetch}
        around(utils.fetch._MapDatasetFetcher, "fetch", before=self._before_map_fetch, **ends)
        around(utils.fetch._IterableDatasetFetcher, "fetch", before=self._before_fetch, **ends)
        around(utils.signal_handling, "_set_worker_signal_handlers", after=self._become_worker)
        # A worker's account of its exception travels with that exception.
        wrapper = sys.modules["torch._utils"].ExceptionWrapper
        around(wrapper, "__init__", after=self._pack_fault)
        around(wrapper, "reraise", before=self._unpack_fault)
        self._recorder.listen("open", self._hooks.guarded(self._on_open))

    def _on_iterator(self, _: None, iterator: Any, loader: Any, *__: Any, **___: Any) -> None:
        if loader not in self._sources:
            self._sources[loader] = BatchSource(_name_of(loader.dataset), weakref.ref(loader))
            self._note_order(loader.dataset)
        is_map = iterator._dataset_kind == 0
        key, source, batches = id(iterator), self._sources[loader], self._steps.batches

        def on_dropped(_: object) -> None:
            self._passes.pop(key, None)
            batches.leave(source)

        self._passes[key] = _Pass(source, weakref.ref(iterator, on_dropped), is_map)

    def _on_dataset(self, dataset: Any) -> None:
        shared = self._recorder.record.shared
        if SHUFFLED not in shared and looks_shuffled(dataset):
            shared[SHUFFLED] = True
            self._recorder.write()

    def _on_reset(self, iterator: Any, *_: Any, **__: Any) -> None:
        if known := self._passes.get(id(iterator)):
            known.drawn.clear()
        self._workers = [*self._workers, *getattr(iterator, "_workers", ())][-_MOST_WORKERS:]
        self._workers = list(dict.fromkeys(self._workers))

    def _on_drawn(self, keys: Any, iterator: Any) -> None:
        if (known := self._passes.get(id(iterator))) and known.is_map:
            indices = _as_indices(keys, iterator._auto_collation)
            known.drawn[getattr(iterator, "_send_idx", 0)], self._drawn = indices, (keys, indices)

    def _is_the_trainers(self) -> bool:
        return not (self._fetches or self._recorder.record.is_worker)

    def _ask(self, iterator: Any) -> None:
        if self._is_the_trainers():
            if source := self._steps.batches.source:
                self._steps.batches.leave(source)
            self._recorder.progress()
            self._recorder.pulse.slots[WAITING] = 1
            self._outlives_failures |= self._failed is not None
            self._fault = self._failed = None
            if not self._steps.site:
                self._steps.mark_loop()

    def _deliver(self, data: Any, iterator: Any) -> None:
        if self._is_the_trainers() and (known := self._passes.get(id(iterator))):
            self._recorder.pulse.slots[WAITING] = 0
            known.source.iterator = known.iterator
            self._steps.batches.deliver(known.source, _taken(known, iterator), data)

    def _on_no_batch(self, error: BaseException, iterator: Any) -> None:
        if self._is_the_trainers() and (known := self._passes.get(id(iterator))):
            self._recorder.pulse.slots[WAITING] = 0
            _taken(known, iterator)
            if isinstance(error, StopIteration):
                known.source.end_pass()
                self._recorder.pulse.batch = ()
                self._workers = [worker for worker in self._workers if worker.exitcode != 0]
            else:
                self._failed, self._failed_in = (id(error), _fetch_of(iterator)), self._steps.count

    def _on_goodbye(self) -> None:
        """A script may catch the error that broke its loop, show no traceback, and exit with 0."""
        is_the_end = self._failed_in == self._steps.count and not self._outlives_failures
        if self._failed and self._fault and is_the_end and not self._recorder.record.death:
            self._deaths.record(self._fault)

    def _become_worker(self, _: None) -> None:
        record = self._recorder.record
        record.is_worker, record.is_trainer = True, False
        if parent := sys.modules["multiprocessing"].parent_process():
            record.parent = parent.pid  # a fork server is not the one that wants the batches
        self._recorder.write()
        self._recorder.take_the_crashes()  # torch's own handlers have just displaced ours

    def _before_fetch(self, *_: Any, indices: Sequence[int] = ()) -> None:
        self._fetches += 1
        if self._fetches == 1:
            pulse = self._recorder.pulse
            pulse.batch, pulse.slots[FETCHING] = indices, 1
            pulse.take_up(NONE)

    def _before_map_fetch(self, fetcher: Any, keys: Any) -> tuple[Any, Any] | None:
        drawn, indices = self._drawn
        indices = indices if drawn is keys else _as_indices(keys, fetcher.auto_collation)
        self._before_fetch(indices=indices)
        if self._fetches > 1:
            return None
        pulse = self._recorder.pulse
        is_only_iterated = type(keys) is tuple and not hasattr(fetcher.dataset, "__getitems__")
        may_mark = fetcher.auto_collation and (type(keys) is list or is_only_iterated)
        if may_mark and len(indices) == len(keys):
            marking = Marking(keys)
            marking.pulse, marking.indices = pulse, indices
            return fetcher, marking
        if len(indices) == 1:
            pulse.take_up(indices[0])
        return None

    def _after_fetch(self, *_: Any) -> None:
        self._fetches -= 1
        if not self._fetches:
            slots = self._recorder.pulse.slots
            slots[FETCHING], slots[SAMPLE] = 0, NONE
            slots[PROGRESS] += 1

    def _on_failed_fetch(self, error: BaseException, fetcher: Any, _: Any) -> None:
        if self._fetches == 1 and isinstance(error, Exception) and type(error) is not StopIteration:
            pulse = self._recorder.pulse
            index, batch, file = pulse.slots[SAMPLE], pulse.batch, pulse.file
            pulse.slots[FETCHING] = 0  # the source files that are read next are no sample's
            failure = self._deaths.describe(error)
            context = {**failure.context, "dataset": _name_of(fetcher.dataset)}
            context |= beneath_subsets(fetcher.dataset, index)
            self._fault = RunFault(
                failure=replace(failure, phase="data", context=context, path=file or None),
                time=time.time(),
                samples=batch if index == NONE else [index],
                is_pinned=index != NONE,
            )
        self._after_fetch()

    def _on_open(self, path: Any, mode: Any, flags: int) -> None:
        pulse = self._recorder.pulse
        if pulse.slots[FETCHING] and isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            is_read = not flags & (os.O_WRONLY | os.O_RDWR)
            if is_read and not name.endswith((".py", ".pyc")) and is_user_file(name):
                pulse.file = name

    def _pack_fault(self, _: None, wrapper: Any, *__: Any, **___: Any) -> None:
        if self._recorder.record.is_worker:
            wrapper.errdiag_fault, self._fault = self._fault, None

    def _unpack_fault(self, wrapper: Any) -> None:
        self._fault = getattr(wrapper, "errdiag_fault", None)

    def _explain(self, chain: list[BaseException]) -> RunFault | None:
        """The fault of the loader that this process is dying of, if it is."""
        if self._failed and self._fault and self._failed[0] in map(id, chain):
            fault, fetch = self._fault, self._failed[1]
            if not any(is_user_file(at.file) for at in fault.failure.locations):
                locations = self._deaths.describe(chain[0]).locations  # the loop's own line
                fault = replace(fault, failure=replace(fault.failure, locations=locations))
            if not fault.is_pinned and len(fault.samples) > 1:
                self._deaths.record(fault)  # in case the search is cut short
                index = guilty_sample(fetch, fault.samples, fault.failure.exception_type)
                if index is not None:
                    return replace(fault, samples=[index], is_pinned=True)
            return fault
        # Its tensors are fetched from a worker, so a dead one may first show as a lost socket.
        deadline = time.monotonic() + (_DYING_SECONDS if self._failed else 0)
        while True:
            for worker in self._workers:
                if worker.exitcode not in (None, 0, -signal.SIGTERM):
                    self._recorder.record.dead_worker = (worker.pid, worker.exitcode)
                    return None
            if not self._workers or time.monotonic() >= deadline:
                return None
            time.sleep(0.02)


def _fetch_of(iterator: Any) -> Fetch:
    kind = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
    fetcher = kind(iterator._dataset, iterator._auto_collation, iterator._collate_fn, False)
    return fetcher.fetch  # type: ignore[no-any-return]


def _taken(known: _Pass, iterator: Any) -> Sequence[int]:
    """The indices of the task that has just been delivered, which the iterator has forgotten."""
    waiting = getattr(iterator, "_task_info", ())
    for task in known.drawn:
        if task not in waiting:
            return known.drawn.pop(task)
    return ()


def _as_indices(keys: Any, is_a_batch: bool) -> Sequence[int]:
    """Empty if the sampler yields keys of another kind."""
    try:
        keys = keys.tolist() if hasattr(keys, "tolist") else keys
        are_several = isinstance(keys, (list, range)) or (is_a_batch and isinstance(keys, tuple))
        indices = list(map(operator.index, keys if are_several else [keys]))
    except TypeError:
        return ()
    return indices if indices and 0 <= min(indices) <= max(indices) <= sys.maxsize else ()


def _name_of(dataset: Any) -> str:
    while type(dataset).__module__.startswith("errdiag."):  # under --skip-bad-samples
        dataset = dataset.dataset
    inner = vars(dataset).get("dataset") if hasattr(dataset, "__dict__") else None
    name = type(dataset).__name__
    return name if inner is None or inner is dataset else f"{name} of {type(inner).__name__}"
