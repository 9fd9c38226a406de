"""Keeps a process's loss, learning rate and memory in a mapped file, which survives its death."""

from __future__ import annotations

import contextlib
import mmap

from errdiag._checks.run.curves import curves_path
from errdiag._checks.run.inside.for_jax import checks
from errdiag._checks.run.inside.for_jax.rates import OptaxRates
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.inside.steps import StepReading
from errdiag._core.curves import Curves
from errdiag._probes.gauges import MemoryGauge, names_the_rate


def install(parts: Parts) -> None:
    gauges, hooks = _Gauges(parts), parts.recorder.hooks("The curves of the loss and the memory")
    parts.steps.on_sample.append(hooks.guarded(gauges.on_sample))
    # First, as another listener may end the job at this very step.
    parts.steps.on_reading.insert(0, hooks.guarded(gauges.on_reading))
    checks.on_check.append(hooks.guarded(gauges.on_state))
    parts.recorder.on_fork.append(gauges.forget)


class _Gauges:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._optax = OptaxRates(parts.recorder.hooks("The curve of the learning rate"))
        self.forget()

    def forget(self) -> None:
        self._curves: Curves | None = None
        self._memory = MemoryGauge()

    def on_reading(self, reading: StepReading) -> None:
        if reading.losses:
            self._opened()["loss"].add(reading.step, sum(loss for loss, _ in reading.losses))
        if reading.rate is not None:
            self._opened()["learning_rate"].add(reading.step, reading.rate)

    def on_sample(self, completed: int) -> None:
        for name, used in self._memory.read(completed - 1).items():
            self._opened()[name].add(completed - 1, used)

    def on_state(self, check: checks.StateCheck) -> None:
        """The arrays of a check are ready, so reading one waits for nothing."""
        from errdiag._checks.run.inside.for_jax import local
        from errdiag._values.arrays import to_float

        leaves = {**check.weights, **check.others}
        named = (leaves[path] for path in leaves if names_the_rate(path))
        with local.looking():
            if (kept := next(named, None)) is not None:
                rate: float | None = to_float(local.pieces(kept)[0])
            else:
                rate = self._optax.greatest(check.others)
        if rate is not None:
            self._opened()["learning_rate"].add(check.step, rate)

    def _opened(self) -> Curves:
        if self._curves is None:
            recorder, memory = self._parts.recorder, None
            path = curves_path(recorder.folder, recorder.record)
            with contextlib.suppress(OSError), open(path, "wb+") as file:
                file.write(bytes(Curves.BYTES))  # on a full disk, a sparse page would be SIGBUS
                file.flush()
                memory = memoryview(mmap.mmap(file.fileno(), Curves.BYTES))
            self._curves = Curves(memory)
        return self._curves
