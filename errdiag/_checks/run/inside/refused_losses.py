"""Finds a loss that a PyTorch script has itself found bad, and so never took a gradient of.

It looks among the script's variables when a batch is passed over, or the script speaks of a NaN.
"""

from __future__ import annotations

import math
import re
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from errdiag._checks.run.inside.frames import is_in_a_debugger, variables_of
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.pulse import FETCHING
from errdiag._diagnose.stacks import is_user_file

# Not at a word's start only, as a terminal's escape sequence ends with a letter.
_SPEAKS_OF_IT = re.compile(r"(?i)nan(?![co])|inf(?![elo])|finite")
_FREE_LOOKS = 20  # after so many in vain, one a second: a look may wait for a device
_MOST_MEMBERS = 16


def install(parts: Parts) -> None:
    look = parts.recorder.hooks("A loss that the script refuses").guarded(_Refusals(parts).look)
    parts.steps.batches.on_passed_over.append(look)
    parts.handlers.on_text.append(lambda text: _SPEAKS_OF_IT.search(text) and look())


class _Refusals:
    def __init__(self, parts: Parts) -> None:
        assert parts.torch_steps
        self._recorder, self._steps, self._torch = parts.recorder, parts.steps, parts.torch_steps
        self._known: Callable[[], Any] = lambda: None  # the last that was refused
        self._in_vain, self._due = 0, 0.0

    def look(self) -> None:
        recorder = self._recorder
        if not recorder.is_training or recorder.pulse.slots[FETCHING] or self._torch.is_in_backward:
            return
        if (now := time.monotonic()) < self._due or not self._steps.batches.may_be_unused():
            return
        losses = [] if is_in_a_debugger() else _losses()
        bad = next((loss for loss in losses if not math.isfinite(loss.item())), None)
        if bad is None:
            self._in_vain += bool(losses)
            self._due = now + (self._in_vain > _FREE_LOOKS)
        elif bad is not self._known() and not self._torch.has_just_used_a_bad_loss():
            self._known = weakref.ref(bad)
            self._torch.refuse(bad)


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
