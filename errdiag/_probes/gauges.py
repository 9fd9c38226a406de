"""Reads the learning rate and the memory in use. Nothing here waits for a device."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from errdiag._core.picture_details import Gauge
from errdiag._processes.capacity import private_memory

_FIRST_STEPS = 32  # each of which is read
_SECONDS_BETWEEN_READS = 0.25
_RATE_NAME = re.compile(r"(?<![A-Za-z])(?:lr|learning_rate)\W*$")


class MemoryGauge:
    """Asking the system would slow a quick step, so it passes over some."""

    def __init__(self) -> None:
        self._due = 0.0

    def read(self, step: int) -> dict[Gauge, float]:
        if (now := time.monotonic()) < self._due and step >= _FIRST_STEPS:
            return {}
        self._due = now + _SECONDS_BETWEEN_READS
        return dict(_memory_in_use())


def _memory_in_use() -> Iterator[tuple[Gauge, float]]:
    """In bytes. Of a device, only once the user's code has started it."""
    if (host := private_memory(os.getpid())) is not None:
        yield "host_memory", host
    bridge = sys.modules.get("jax._src.xla_bridge")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield "device_memory", torch.cuda.memory_allocated()
    elif bridge and bridge.backends_are_initialized():
        statistics = sys.modules["jax"].local_devices()[0].memory_stats() or {}
        if "bytes_in_use" in statistics:
            yield "device_memory", statistics["bytes_in_use"]


def rate_of(groups: Iterable[dict[str, Any]]) -> float | None:
    """The greatest of PyTorch's parameter groups, less any that is kept on a device."""
    greatest = None
    for group in groups:
        rate: Any = group.get("lr")
        if isinstance(rate, int | float) or getattr(rate, "is_cpu", False):
            greatest = float(rate) if greatest is None else max(greatest, float(rate))
    return greatest


def names_the_rate(path: str) -> bool:
    """As a metric `lr` does, or the `hyperparams['learning_rate']` of an optax state."""
    has_the_letters = "lr" in path or "learning_rate" in path  # a model has thousands of paths
    return has_the_letters and _RATE_NAME.search(path) is not None
