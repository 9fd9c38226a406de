"""The learning rate and the memory after a step of a scan."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping

from errdiag._checks.steps.judge import Key
from errdiag._core.curves import is_worth_sampling
from errdiag._core.picture_details import Gauge
from errdiag._probes.gauges import MemoryGauge, names_the_rate, rate_of
from errdiag._values.arrays import is_inexact, size_of, to_float


class StepGauges:
    """`holders` walks the state for its objects, among which are PyTorch's optimizers."""

    def __init__(self, holders: Callable[[], Iterable[object]]) -> None:
        self._holders = holders
        self._optimizers: list[weakref.ref[object]] = []
        self._next_walk = 0
        self._memory = MemoryGauge()

    def read(self, step: int, results: Mapping[Key, object]) -> dict[Gauge, float]:
        """Empty for most steps of a long scan."""
        if not is_worth_sampling(step):
            return {}
        gauges = self._memory.read(step)
        rate = rate_of(self._groups(step))
        if rate is None:
            named = (value for (_, path), value in results.items() if names_the_rate(path))
            rate = next((to_float(v) for v in named if is_inexact(v) and size_of(v) == 1), None)
        if rate is not None:
            gauges["learning_rate"] = rate
        return gauges

    def _groups(self, step: int) -> list[dict[str, object]]:
        if step >= self._next_walk and (optim := sys.modules.get("torch.optim")):
            self._next_walk = 2 * step + 1
            found = (each for each in self._holders() if issubclass(type(each), optim.Optimizer))
            self._optimizers = list(map(weakref.ref, found))
        living = (each for reference in self._optimizers if (each := reference()) is not None)
        return [group for each in living for group in vars(each).get("param_groups", ())]
