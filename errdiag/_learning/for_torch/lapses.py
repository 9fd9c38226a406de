"""`not-learning` for a loop that has taken steps, and goes on to take gradients without any."""

from __future__ import annotations

from errdiag._core.failure import Failure, Location
from errdiag._learning.verdicts import Symptom, Symptoms

_TOPIC = "no more steps"
_FEWEST_PASSES = 50
_TIMES_THE_LONGEST = 4  # accumulation so far
_SITES_NOTED = 8


class Lapses:
    """It only counts, in nearly all passes."""

    def __init__(self, verdicts: Symptoms) -> None:
        self._verdicts = verdicts
        self._passes = self._pending = self._due = 0
        self._sites: set[tuple[Location, ...]] = set()

    def before_backward(self) -> None:
        self._passes += 1
        self._pending += 1
        if self._passes <= _SITES_NOTED:
            self._sites.add(self._verdicts.here())
        # From another line, they serve a saliency map or an attack.
        elif self._pending == self._due and (site := self._verdicts.here()) in self._sites:
            step = self._verdicts.now()
            failure = Failure(
                "not-learning",
                f"gradients are still taken, but the optimizer has not stepped since step {step:,}",
                locations=site,
                hint="Check the condition around optimizer.step(). One that skips bad gradients "
                "may now skip them all.",
                kind="no step",
                phase="update",
            )
            self._verdicts.set(_TOPIC, Symptom(failure, step))

    def after_update(self) -> None:
        if self._pending * _TIMES_THE_LONGEST >= self._due:
            self._due = max(self._pending * _TIMES_THE_LONGEST + 1, _FEWEST_PASSES)
            self._verdicts.set(_TOPIC, None)
        self._pending = 0
