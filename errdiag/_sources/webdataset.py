"""WebDataset: a list of stages, of which the first name the shards and the next read the tars."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from errdiag._core.items import Address
from errdiag._sources.interface import (
    Guard,
    Handling,
    ReadFault,
    Sharded,
    ShardFile,
    Through,
    filled,
    surviving_rows,
)
from errdiag._sources.restarts import Stage, survive
from errdiag._values.classes import has_base

_READERS = re.compile(r"StreamingOpen|FileCache|url_opener|tar_?file|group_by_keys")
_SHUFFLES = re.compile(r"_?(det)?shuffle\d*", re.I)  # a stage with a longer name may do more
_SPLITS = ("split_by_node", "split_by_worker", "single_node_only")
#: They take no row before they have yielded all that they make of the last.
_ROW_BY_ROW = {
    *("_map", "_decode", "_xdecode", "_select", "_rename", "_associate", "_map_dict", "_to_tuple"),
    *("_map_tuple", "_extract_keys", "_rename_keys", "_unbatched", "_unlisted"),
}
#: They change nothing in a sample.
_LEFT_OUT = {"check_empty", "_info", "_log_keys", "_rsample", "Cached", "LMDBCached", *_SPLITS}
_HANDLINGS: dict[str, Handling] = {
    **dict.fromkeys(("ignore_and_continue", "warn_and_continue"), "dropped"),
    **dict.fromkeys(("ignore_and_stop", "warn_and_stop"), "stopped"),
}
_UNKNOWN_WIDTH = 256  # rows that a stage of the user's own gets at a time
_MOST_PLACES = 200_000  # more rows than shuffles hold


@dataclass(frozen=True)
class _Parts:
    dataset: Any
    head: list[Any]  # these yield URLs
    readers: list[Any]
    tail: list[Any]  # these take samples

    def chain(self, stages: Iterable[Any], inputs: Any) -> Iterator[Any]:
        for stage in stages:
            inputs = self.dataset.invoke(stage, inputs)
        return iter(cast(Iterable[Any], inputs))


def source_of(dataset: Any) -> Sharded | None:
    if _is_mix(dataset):
        sources = [source_of(part) for part in dataset.datasets]
        known = [source for source in sources if source]
        shards = [shard for source in known for shard in source.shards]
        is_shared_out = all(source.is_shared_out for source in known)
        return Sharded(shards, is_shared_out=is_shared_out) if len(known) == len(sources) else None
    layers = _layers_of(dataset)
    parts = _parts_of(dataset, _stages_in(layers))
    if parts is None or not isinstance(urls := getattr(parts.head[0], "urls", None), list):
        return None
    names = [_name(stage) for stage in (*parts.head, *parts.tail)]
    if "islice" in names:  # which rows it keeps depends on all that came before
        return None
    choosers = [stage for stage in parts.head[1:] if _is_kept(stage)]
    chosen = parts.chain(choosers, ({"url": url} for url in dict.fromkeys(urls)))
    places = {url: place for place, url in enumerate(urls)}
    entries = sorted(chosen, key=lambda entry: (places.get(_url(entry), 0), _url(entry)))
    tail = [stage for stage in parts.tail if _is_kept(stage)]
    is_resampled = "Resampled" in names[0]
    is_repeated = any(getattr(layer, "repetitions", 1) != 1 for layer in layers)
    is_one_pass = not (is_repeated or is_resampled) and len(places) == len(urls)
    loader = next(filter(_is_loader, layers), None)
    may_choose = bool(choosers) or bool(loader is not None and loader.worker_init_fn)
    is_counted = is_one_pass and "_rsample" not in names and all(map(_is_row_by_row, tail))
    return Sharded(
        [_TarFile(parts, entry, tail) for entry in entries],
        promised=getattr(dataset, "size", None) if is_counted else None,
        is_shared_out=is_resampled or "split_by_worker" in names or may_choose,
        workers=None if loader is None else loader.num_workers,
    )


def is_random(dataset: Any) -> bool:
    """Whether it draws by the clock, whatever is seeded."""
    return any(
        "Resampled" in _name(stage)
        or (_name(stage) == "_shuffle" and not any(map(_arguments(stage).get, ("seed", "rng"))))
        for stage in dataset.pipeline
    )


def is_sliced(dataset: Any) -> bool:
    return "islice" in map(_name, _stages_of(dataset))


def guarded(dataset: Any, guard: Guard) -> Any:
    """A copy that shuffles and splits as `dataset` does, and goes on after an error."""
    if _is_mix(dataset):
        mix = copy.copy(dataset)
        mix.datasets = [guarded(part, guard) or part for part in dataset.datasets]
        return mix
    if (parts := _parts_of(dataset, _stages_of(dataset))) is None:
        return None
    rows: OrderedDict[Address, int] = OrderedDict()

    def read(entries: Iterable[Any]) -> Iterator[Any]:
        for entry in entries:
            for row, sample in surviving_rows(_TarFile(parts, entry, []), guard):
                if guard.is_a_scan:
                    rows[_address_in(sample)] = row
                    if len(rows) > _MOST_PLACES:
                        rows.popitem(last=False)
                yield sample

    def locate(sample: Any) -> Address:
        address = _address_in(sample)
        return address._replace(row=rows.get(address)) if address.file else address

    def note_each(samples: Iterable[Any]) -> Iterator[Any]:
        for sample in samples:
            guard.in_hand = locate(sample)
            yield sample

    def report(error: Exception, sample: Any) -> None:
        guard.report(ReadFault(error), locate(sample))

    def heard(stage: Any, samples: Iterator[Any]) -> Any:
        faults: list[ReadFault] = []

        def feed() -> Iterator[Any]:
            for sample in samples:
                yield sample
                while faults:
                    guard.report(faults.pop(), locate(sample))

        return dataset.invoke(_listened_to(stage, faults), feed())

    def restarting(stage: Any) -> Any:
        name, run = _name(stage), functools.partial(dataset.invoke, stage)
        if guard.is_a_scan:
            run = functools.partial(heard, stage)
        if name == "_batched":
            alone = functools.partial(dataset.invoke, _with(stage, partial=True))
            steps = Stage(run, _batch_size(stage) + 1, ahead=1, alone=alone)
            return functools.partial(survive, steps, report=report)
        is_fragile = _is_kept(stage) and name != "islice"
        return functools.partial(survive, Stage(run), report=report) if is_fragile else stage

    safe = copy.copy(dataset)
    # A worker whose one shard is bad has nothing to yield, which is no error then.
    tail = [stage for stage in parts.tail if _name(stage) != "check_empty"]
    stages = list(map(restarting, tail))
    if guard.is_a_scan:  # after the last stage that holds rows back
        holding = (place + 1 for place, stage in enumerate(tail) if not _is_row_by_row(stage))
        stages.insert(max(holding, default=0), note_each)
    safe.pipeline = [*parts.head, read, *stages]
    return safe


def guard_all(library: Any, through: Through) -> None:
    one_pass = library.DataPipeline.iterator1

    def guarded_pass(dataset: Any) -> Any:
        if _parts_of(dataset, _stages_of(dataset)) is None:
            return one_pass(dataset)
        return through(dataset, lambda guard: iter(one_pass(guarded(dataset, guard))))

    library.DataPipeline.iterator1 = guarded_pass


class _TarFile(ShardFile):
    has_keys = True

    def __init__(self, parts: _Parts, entry: Any, tail: list[Any]) -> None:
        super().__init__()
        self._parts, self._entry, self._tail = parts, entry, tail
        self.file = _url(entry)
        for stage in tail:
            if not _is_row_by_row(stage):
                is_batch = _name(stage) == "_batched"
                self.width = max(self.width, _batch_size(stage) if is_batch else _UNKNOWN_WIDTH)
                self.keeps_order &= is_batch

    def rows(self) -> Iterator[Any]:
        """One sample behind the reader, since the last before a cut may lack some members."""
        faults: list[ReadFault] = []
        repeated: list[ReadFault] = []  # the sample after `last` has the same key
        readers = [_listened_to(stage, faults, is_reader=True) for stage in self._parts.readers]
        before = last = None
        try:
            for sample in self._parts.chain(readers, iter([copy.copy(self._entry)])):
                if last is not None:
                    yield last
                    yield from repeated
                before, last, repeated = last, sample, []
                if faults:
                    repeated = [fault for fault in faults if not fault.is_of_the_file][:1]
                    faults[:] = (fault for fault in faults if fault.is_of_the_file)
        except Exception as error:
            faults.append(ReadFault(error, is_of_the_file=True))
        is_partial = faults and isinstance(before, dict) and set(last or ()) < set(before)
        if last is not None and not is_partial:
            yield last
        yield from repeated
        for fault in [fault for fault in faults if fault.is_of_the_file][:1]:
            yield replace(fault, message=_plain_message(fault.error))

    def run(self, rows: Iterator[Any]) -> Iterator[Any]:
        return self._parts.chain(self._stages, map(copy.copy, rows))

    @functools.cached_property
    def _stages(self) -> list[Any]:
        stages = [_listened_to(stage, self.handled) for stage in self._tail]
        later = [*stages[1:], None]
        return [_for_any_count(stage, after) for stage, after in zip(stages, later, strict=False)]

    def key_of(self, row: Any) -> str | None:
        key = row.get("__key__") if isinstance(row, dict) else None
        return None if key is None else str(key)


def _plain_message(error: BaseException) -> str | None:
    """Without the stream and the URL, which WebDataset adds to an error's arguments."""
    stream = next((part for part in error.args[1:] if hasattr(part, "read")), None)
    if stream is None or getattr(error, "errno", None):
        return None
    is_a_command = has_base(stream, "webdataset", "Pipe")
    if is_a_command and stream.status not in (None, *stream.ignore_status):
        return f"the command that fetches it exited with status {stream.status}"
    return str(error.args[0]).partition(" @ <")[0]


def _is_mix(dataset: Any) -> bool:
    return any(has_base(dataset, "webdataset", name) for name in ("RandomMix", "RoundRobin"))


def _is_loader(value: Any) -> bool:
    return has_base(value, "torch", "DataLoader")


def _address_in(sample: Any) -> Address:
    named = sample if isinstance(sample, dict) else {}
    url, key = named.get("__url__"), named.get("__key__")
    return Address(url, key=key) if isinstance(key, str) else Address()  # a batch has lists


def _parts_of(dataset: Any, stages: list[Any]) -> _Parts | None:
    readers = [place for place, stage in enumerate(stages) if _READERS.search(_name(stage))]
    if not readers or readers[0] == 0:
        return None
    first, end = readers[0], readers[-1] + 1
    return _Parts(dataset, stages[:first], stages[first:end], stages[end:])


def _is_pipeline(dataset: Any) -> bool:
    """Not a subclass that iterates in its own way."""
    is_ours = has_base(dataset, "webdataset", "DataPipeline")
    return is_ours and type(dataset).__iter__.__module__.startswith("webdataset.")


def _layers_of(dataset: Any) -> list[Any]:
    """The pipelines and loaders that begin with one another, as in a `WebLoader`."""
    if _is_loader(dataset):
        inner = _layers_of(dataset.dataset)
        return [*inner, dataset] if inner else []
    return [*_layers_of(dataset.pipeline[0]), dataset] if _is_pipeline(dataset) else []


def _stages_in(layers: list[Any]) -> list[Any]:
    stages: list[Any] = []
    filters = sys.modules.get("webdataset.filters")
    for layer in layers:
        assert filters
        if not _is_loader(layer):
            stages += layer.pipeline[bool(stages) :]
        elif layer.batch_size:
            stages.append(filters.batched(layer.batch_size, layer.collate_fn, not layer.drop_last))
        else:
            stages.append(filters.map(layer.collate_fn))
    return stages


def _stages_of(dataset: Any) -> list[Any]:
    """Those that make the very same stream when they are run as one pipeline."""
    if not _is_pipeline(dataset):
        return []
    first, *rest = dataset.pipeline
    inner = _stages_of(first) if getattr(first, "repetitions", None) == 1 else []
    return [*(inner or [first]), *rest]


def _for_any_count(stage: Any, after: Any) -> Any:
    """A batching stage that drops no rows."""
    if _name(stage) != "_batched" or (given := _arguments(stage)).get("partial", True):
        return stage
    if after is None or _name(after) in ("_unbatched", "_unlisted"):
        return _with(stage, partial=True)
    collate = filled(given["collation_fn"] or list, given["batchsize"])
    return _with(stage, partial=True, collation_fn=collate)


def _function(stage: Any) -> Any:
    if has_base(stage, "webdataset", "FilterFunction"):
        return stage.f
    return stage.func if isinstance(stage, functools.partial) else stage


def _name(stage: Any) -> str:
    function = _function(stage)
    return str(getattr(function, "__name__", type(function).__name__))


def _url(entry: Any) -> str:
    return str(entry["url"] if isinstance(entry, dict) else entry)


def _is_kept(stage: Any) -> bool:
    return _name(stage) not in _LEFT_OUT and not _SHUFFLES.fullmatch(_name(stage))


def _is_row_by_row(stage: Any) -> bool:
    return _name(stage) in _ROW_BY_ROW and _function(stage).__module__.startswith("webdataset.")


def _arguments(stage: Any) -> dict[str, Any]:
    """Those that a stage's function gets after its input, by name and with the defaults."""
    if not inspect.isfunction(function := _function(stage)):
        return {}
    named = getattr(stage, "kw", getattr(stage, "keywords", {}))
    call = inspect.signature(function).bind_partial(None, *getattr(stage, "args", ()), **named)
    call.apply_defaults()
    return dict(call.arguments)


def _with(stage: Any, **changes: Any) -> Any:
    """`stage` with other arguments, however they were passed."""
    function = _function(stage)
    call = inspect.signature(function).bind_partial()
    call.arguments.update(_arguments(stage) | changes)
    filters = sys.modules["webdataset.filters"]
    return filters.FilterFunction(function, *call.args[1:], **call.kwargs)


def _batch_size(stage: Any) -> int:
    return int(_arguments(stage).get("batchsize", _UNKNOWN_WIDTH))


def _listened_to(stage: Any, faults: list[ReadFault], *, is_reader: bool = False) -> Any:
    """`stage`, with a handler that notes what the user's own would have hidden."""
    handler = _arguments(stage).get("handler") or getattr(stage, "handler", None)
    if not callable(handler):
        return stage

    def listener(error: Exception) -> bool:
        is_stock = getattr(handler, "__module__", "").startswith("webdataset.")
        handling = _HANDLINGS.get(handler.__name__) if is_stock else None  # they warn and sleep
        is_a_row = is_reader and "duplicate file name" in str(error.args[:1])
        with contextlib.suppress(Exception) if is_a_row else contextlib.nullcontext():
            handling = handling or ("dropped" if handler(error) else "stopped")
        faults.append(ReadFault(error, is_reader and not is_a_row, handling=handling))
        return _name(stage) != "FileCache"  # which would try ten times, for minutes

    if "handler" in _arguments(stage):
        return _with(stage, handler=listener)
    stage = copy.copy(stage)
    stage.handler = listener
    return stage
