"""Hears PyTorch's backward passes and updates. In most steps it only counts them."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from errdiag._learning.for_torch import tensors
from errdiag._learning.for_torch.lapses import Lapses
from errdiag._learning.for_torch.omissions import Omissions
from errdiag._learning.for_torch.stale import StaleGradients
from errdiag._learning.for_torch.updates import Updates
from errdiag._learning.losses import LossWatch
from errdiag._learning.stillness import FEWEST_UPDATES
from errdiag._learning.verdicts import Symptoms
from errdiag._probes.patching import Hooks

_RECENT_UPDATES = 20
_MOST_OPTIMIZERS = 16  # with more, each weight has its own, which steps inside the backward pass


@dataclass
class _Known:
    optimizer: Callable[[], Any]
    stale: StaleGradients
    last_update: float = -math.inf


class TorchWatch:
    """With `counted_first`, a step is no longer under way when its update is heard of."""

    def __init__(
        self, verdicts: Symptoms, losses: LossWatch, *, counted_first: bool = False
    ) -> None:
        self._verdicts, self._losses, self._names = verdicts, losses, tensors.WeightNames()
        self._lag = int(counted_first)
        self._known: dict[int, _Known] = {}  # by the optimizer's id
        self._omissions = Omissions(verdicts, self.optimizers)
        self._lapses = Lapses(verdicts)
        self.updates = Updates(verdicts, losses, self._names, self.optimizers)
        self.updates.reached = self._omissions.outside
        self.optimizers_made = 0
        self._alert_until = FEWEST_UPDATES  # after it, only sampled updates need more than a count

    def optimizers(self, since: float = -math.inf) -> list[Any]:
        """Those whose last update is no earlier than `since`."""
        alive = (one.optimizer() for one in list(self._known.values()) if one.last_update >= since)
        return [optimizer for optimizer in alive if getattr(optimizer, "param_groups", None)]

    def optimizers_at_work(self) -> list[Any]:
        return self.optimizers(self.updates.count - _RECENT_UPDATES)

    def add_optimizer(self, optimizer: Any, *, is_new: bool = True) -> _Known:
        """If it `is_new`, the caller is the line that makes it."""
        key, known = id(optimizer), self._known
        if key not in known:
            reference = weakref.ref(optimizer, lambda _: known.pop(key, None))
            known[key] = _Known(reference, StaleGradients(self._verdicts, self._names))
            self.optimizers_made += 1
            self._alert_until = self.updates.count + FEWEST_UPDATES
            self._omissions.on_optimizer(self.updates.count, is_new=is_new)
            self._losses.start_over()
        return known[key]

    def before_backward(self, loss: Any) -> None:
        self._lapses.before_backward()
        if self.updates.count <= self._alert_until and self._may_look():
            self.updates.before_backward()
            self._omissions.before_backward(loss, self.updates.count)
            for known in list(self._known.values()):
                known.stale.before_backward(loss)

    def after_update(self, optimizer: Any, scaler: Any = None) -> None:
        known = self._known.get(id(optimizer)) or self.add_optimizer(optimizer, is_new=False)
        self._lapses.after_update()
        step = self._verdicts.now() - self._lag
        is_due = self.updates.counts(optimizer, step)
        count = known.last_update = self.updates.count
        is_testing = known.stale.counts()
        if (is_due or is_testing or count <= self._alert_until) and self._may_look():
            if is_due:
                self.updates.look(optimizer, scaler, step)
            self._omissions.after_update(count)
            if is_testing:
                known.stale.after_update(optimizer, step)
                self._alert_until = max(self._alert_until, count + _RECENT_UPDATES)

    def _may_look(self) -> bool:
        return len(self._known) <= _MOST_OPTIMIZERS and tensors.may_read()


class TorchHooks:
    """Tells the watch that `current` gives, if it gives one, of what PyTorch does."""

    def __init__(self, hooks: Hooks, torch: Any, current: Callable[[], TorchWatch | None]) -> None:
        self._current = current
        self.before_backward: list[Callable[[Any], None]] = []  # with the loss
        self.after_update: list[Callable[[Any], None]] = []  # with the optimizer, skipped or not
        self._scaler: Any = None  # while it decides on an update
        self._has_stepped = False
        self._task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
        optimizers = sys.modules["torch.optim.optimizer"]
        hooks.around(optimizers.Optimizer, "__init__", after=self._on_optimizer)
        optimizers.register_optimizer_step_post_hook(hooks.guarded(self._after_step))
        hooks.around(torch.autograd, "backward", before=self._before_backward)
        # When it skips an update, the optimizer's hook stays silent.
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        hooks.around(scaler, "step", before=self._before_scaled, after=self._after_scaled)
        # torch.compile must not take these hooks for part of the model.
        hooks.when_imported("torch._dynamo", lambda dynamo: dynamo.trace_rules.add("errdiag"))

    def _on_optimizer(self, _: None, optimizer: Any, *__: Any, **___: Any) -> None:
        if watch := self._current():
            watch.add_optimizer(optimizer)

    def _before_backward(self, tensors: Any = None, *_: Any, **__: Any) -> None:
        # Activation checkpointing starts backward passes inside the real one.
        if (watch := self._current()) and self._task() == -1:
            watch.before_backward(tensors)
            for listener in self.before_backward:
                listener(tensors)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._has_stepped = True
        if watch := self._current():
            watch.after_update(optimizer, self._scaler)
            for listener in self.after_update:
                listener(optimizer)

    def _before_scaled(self, scaler: Any, *_: Any, **__: Any) -> None:
        self._scaler, self._has_stepped = scaler, False

    def _after_scaled(self, _: Any, scaler: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        if not self._has_stepped:
            self._after_step(optimizer)
        self._scaler = None
