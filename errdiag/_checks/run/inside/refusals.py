"""Finds a loss or a gradient that a PyTorch script has itself found bad, and so has not used.

It looks when the script passes over a batch or an update, or speaks of a NaN.
"""

from __future__ import annotations

import _thread
import math
import re
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from errdiag._checks.run.inside.frames import is_in_a_debugger, variables_of
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.pulse import BACKWARDS, FETCHING
from errdiag._checks.run.records import NON_FINITE, RunFault
from errdiag._diagnose.stacks import is_user_file

# Not at a word's start only, as a terminal's escape sequence ends with a letter.
_SPEAKS_OF_IT = re.compile(r"(?i)nan(?![co])|inf(?![elo])|finite")
_FREE_LOOKS = 20  # after so many in vain, one a second: a look may wait for a device
_MOST_MEMBERS = 16
_SURELY_STUCK = 50  # gradients in a row


def install(parts: Parts) -> None:
    refusals = _Refusals(parts)
    guarded = parts.recorder.hooks("A loss or a gradient that the script refuses").guarded
    look = guarded(refusals.look)
    parts.steps.batches.on_passed_over.append(look)
    parts.handlers.on_text.append(lambda text: _SPEAKS_OF_IT.search(text) and look())
    parts.deaths.on_goodbye.append(guarded(refusals.on_goodbye))


class _Refusals:
    """A bad gradient counts only if steps do not resume: a loss scale makes one now and then."""

    def __init__(self, parts: Parts) -> None:
        assert parts.torch_steps
        self._recorder, self._steps, self._torch = parts.recorder, parts.steps, parts.torch_steps
        self._known: Callable[[], Any] = lambda: None  # the last loss that was refused
        self._in_vain, self._due = 0, 0.0
        self._gradient: RunFault | None = None  # the first of the latest step that had any
        self._backwards = 0  # at the last look at the gradients
        self._has_recovered = False

    def look(self) -> None:
        recorder = self._recorder
        if not recorder.is_training or recorder.pulse.slots[FETCHING] or self._torch.is_in_backward:
            return
        if self._steps.thread not in (0, _thread.get_ident()):  # one that reads ahead, or logs
            return
        is_unused, is_overdue = self._steps.batches.may_be_unused(), self._torch.is_update_overdue()
        now = time.monotonic()
        if not (is_unused or is_overdue) or now < self._due or is_in_a_debugger():
            return
        found = self._look_at_the_losses() if is_unused else None
        if is_overdue and not found:
            found = self._look_at_the_gradients()
        self._in_vain += found is False
        self._due = now + (found is False and self._in_vain > _FREE_LOOKS)

    def _look_at_the_losses(self) -> bool | None:
        """Whether one is bad. None if there was nothing to read."""
        losses = _losses()
        bad = next((loss for loss in losses if not math.isfinite(loss.item())), None)
        if bad is None:
            return False if losses else None
        if bad is not self._known() and not self._torch.has_just_used_a_bad_loss():
            self._known = weakref.ref(bad)
            self._torch.refuse(bad)
        return True

    def _look_at_the_gradients(self) -> bool | None:
        backwards, self._backwards = self._backwards, self._recorder.pulse.slots[BACKWARDS]
        if backwards == self._backwards or self._torch.has_just_used_a_bad_loss():
            return None
        if (weight := self._torch.weights.with_a_bad_gradient()) is None:
            return False
        if self._gradient and self._gradient.step == self._steps.count:
            self._gradient.count += 1
        else:
            self._has_recovered = self._gradient is not None
            self._gradient = self._describe()
        for listener in self._torch.on_refused_gradient:
            listener(weight)
        if self._gradient.count == _SURELY_STUCK:
            self._report(self._gradient)
        return True

    def _describe(self) -> RunFault:
        message = "a gradient is not finite, so the script takes no step"
        failure = self._steps.failure(message, "gradient", {})
        return RunFault(
            failure=replace(failure, phase="backward"),
            time=time.time(),
            step=self._steps.count,
            samples=self._torch.samples_of_the_step(),
        )

    def on_goodbye(self) -> None:
        fault = self._gradient
        is_the_end = fault and fault.step == self._steps.count
        if fault and is_the_end and (fault.count > 1 or not self._has_recovered):
            self._report(fault)

    def _report(self, fault: RunFault) -> None:
        self._recorder.flush()
        known = self._recorder.record.faults.get(NON_FINITE)
        if known is None or known.failure.severity == "warning":
            self._recorder.add_fault(NON_FINITE, fault)


def _losses() -> list[Any]:
    """Those of the innermost frame that has any. One with no graph is a metric."""
    torch = sys.modules["torch"]
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_user_file(frame.f_code.co_filename):
            continue
        found = {
            name: value
            for name, value in _named(variables_of(frame))
            if type(value) is torch.Tensor and value.grad_fn is not None and value.numel() == 1
        }
        if found:
            from errdiag._checks.steps.results import is_named_loss

            # Beside it, a sum over the epoch may be bad for an earlier reason.
            names = ["loss"] if "loss" in found else list(filter(is_named_loss, found))
            if names:
                return [found[name] for name in names]
    return []


def _named(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        yield name, value
        if issubclass(type(value), dict) and dict.__len__(value) <= _MOST_MEMBERS:
            yield from ((f"{name}.{k}", v) for k, v in dict.items(value) if type(k) is str)
