"""Follows each pass over a DataLoader: how it began, and whether it is being trained on."""

from __future__ import annotations

import sys
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from errdiag._checks.run.inside.batches import Batch, BatchSource
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import Steps
from errdiag._learning.for_torch.watch import TorchHooks
from errdiag._values.arrays import kind_of, to_host

FIRST_BATCHES = 4
_MOST_WORKERS = 16
_DIGESTED_PASSES = 3
_MOST_ELEMENTS = 1 << 12  # of each array, evenly spread
_MOST_MEMBERS = 16


@dataclass(eq=False)
class Loader:
    """What is known of one DataLoader."""

    reference: Callable[[], Any]
    passes: int = 0
    is_trained_on: bool = False  # a backward pass has come between two of its batches
    last_order: Any = None
    inspections: int = 0


@dataclass(eq=False)
class Pass:
    loader: Loader
    source: BatchSource
    step: int  # at which it began
    wanted: int  # how many of its first batches are noted
    batches: int = 0
    backwards: int = 0  # that came directly after one of its batches
    indices: list[int] = field(default_factory=list)
    digests: list[int | None] = field(default_factory=list)


class Passes:
    def __init__(self, recorder: Recorder, steps: Steps, torch_hooks: TorchHooks) -> None:
        self._steps = steps
        self.on_batch: list[Callable[[Pass], None]] = []
        self.on_backward: list[Callable[[], None]] = []
        #: Once for each pass that is trained on, when its first batches are known.
        self.on_opening: list[Callable[[Pass], None]] = []
        self._loaders: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._current: Pass | None = None
        self._is_settled = False  # a backward pass has come since the listeners heard of a batch
        hooks = recorder.hooks("The order of the data, and evaluation")
        torch_hooks.before_backward.append(hooks.guarded(self._before_backward))
        steps.batches.on_delivery.append(hooks.guarded(self._on_delivery))
        base = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
        hooks.around(base, "__init__", after=self._on_iterator)

    def _on_iterator(self, _: None, iterator: Any, loader: Any, *__: Any, **___: Any) -> None:
        self._iterators[iterator] = self._loaders.setdefault(loader, Loader(weakref.ref(loader)))

    def _on_delivery(self, source: BatchSource, batch: Batch, data: Any) -> None:
        if (iterator := source.iterator()) is None:
            return
        this = self._current
        is_same = this and this.source is source and iterator._num_yielded > 1
        if this and is_same and not this.wanted:
            return  # as for most batches: the pass is trained on, and its opening has been judged
        if (loader := self._iterators.get(iterator)) is None:
            return
        this = self._passes.get(iterator)
        if this is None or iterator._num_yielded == 1:
            loader.passes += 1
            wanted = max(FIRST_BATCHES, 2 * min(iterator._num_workers, _MOST_WORKERS))
            this = self._passes[iterator] = Pass(loader, source, self._steps.count, wanted)
        this.batches += 1
        if this.batches <= this.wanted:
            this.indices += batch.indices
            if loader.passes <= _DIGESTED_PASSES:
                this.digests.append(_digest(data))
        loader.is_trained_on |= this.backwards > 0
        self._current, self._is_settled = this, False
        for listener in self.on_batch:
            listener(this)

    def _before_backward(self, _: Any) -> None:
        if (this := self._current) and not this.wanted and self._is_settled:
            return
        self._is_settled = True
        if this and not this.source.is_exhausted:
            this.backwards += 1
            if this.wanted and this.batches >= this.wanted:
                this.wanted, this.loader.is_trained_on = 0, True
                for opened in self.on_opening:
                    opened(this)
        for listener in self.on_backward:
            listener()


def _digest(value: Any, depth: int = 3) -> int | None:
    """Equal for equal batches, in any process. None if a part of it cannot be read cheaply."""
    if type(value) in (str, bytes, int, float, bool, type(None)):
        return zlib.crc32(ascii(value).encode())
    if kind := kind_of(value):
        if kind == "torch" and not (value.is_cpu and str(value.layout) == "torch.strided"):
            return None
        if kind == "jax" or getattr(value, "is_nested", False) or str(value.dtype) == "object":
            return None
        flat = (value.detach() if kind == "torch" else value).reshape(-1)
        return zlib.crc32(to_host(flat[:: len(flat) // _MOST_ELEMENTS | 1]).tobytes())
    if not depth or not isinstance(value, Mapping | list | tuple):
        return None
    members = list(value.values() if isinstance(value, Mapping) else value)[:_MOST_MEMBERS]
    parts = [_digest(member, depth - 1) for member in members]
    return None if None in parts else zlib.crc32(ascii(parts).encode())
