"""Watches PyTorch's backward passes and optimizers, and reads no device in an ordinary step."""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from errdiag._checks.run.inside.batches import Batch
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import StepReading, Steps
from errdiag._checks.run.inside.torch_weights import Weights, read_scalars
from errdiag._checks.run.pulse import BACKWARDS

_MOST_HELD_BACK = 2000


@dataclass
class _HeldBack:
    """The numbers of one step, still on their device."""

    step: int
    time: float
    losses: list[tuple[Any, Batch | None]] = field(default_factory=list)
    canary: tuple[Any, Any] | None = None  # a reference to a weight, and its sum after the update
    rate: float | None = None


class TorchSteps:
    """A step is the first update after a backward pass, so that two optimizers count once."""

    def __init__(self, recorder: Recorder, steps: Steps, torch: Any) -> None:
        self._recorder, self._steps, self._torch = recorder, steps, torch
        self._hooks = hooks = recorder.hooks("The steps and their losses")
        self.before_backward: list[Callable[[Any], None]] = []  # with the loss
        self.on_refused_gradient: list[Callable[[Any], None]] = []  # with its weight
        self._has_optimizer = False
        self._begin()
        recorder.on_fork.append(self._begin)
        recorder.on_flush.append(hooks.guarded(self._flush))
        hooks.guarded(self._install)()

    def _begin(self) -> None:
        self._held: list[_HeldBack] = []
        self._has_gradients = self._takes_gradients = False
        self._calls_backward = self._is_in_grad = False
        self._depth = 0
        self._passes = self._most_passes = 0  # backward: in this step, and in any before it
        self._last_loss: Any = None  # that of the last backward pass
        self.weights = Weights(self._torch, self._hooks.guarded(self._flush))
        self._scaler: Callable[[], Any] = lambda: None
        self._finite_after = -1  # the last step after which all weights were finite

    def _install(self) -> None:
        hooks, torch = self._hooks, self._torch
        leave = {"after": self._after_backward, "failed": self._after_backward}
        hooks.around(torch.autograd, "backward", before=self._before_backward, **leave)
        # Beneath `grad`, which torch.compile knows by its identity.
        if hasattr(torch.autograd, "_engine_run_backward"):
            leave = {"after": self._after_grad, "failed": self._after_grad}
            hooks.around(torch.autograd, "_engine_run_backward", before=self._before_grad, **leave)
        optimizers = sys.modules["torch.optim.optimizer"]
        hooks.around(optimizers.Optimizer, "__init__", after=self._on_optimizer)
        optimizers.register_optimizer_step_post_hook(hooks.guarded(self._after_update))
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        hooks.around(scaler, "_lazy_init_scale_growth_tracker", after=self._on_scaler)
        # When it skips an update, the optimizer's hook stays silent.
        hooks.around(scaler, "_maybe_opt_step", after=self._after_scaled_update)

    def _on_optimizer(self, *_: Any, **__: Any) -> None:
        self._has_optimizer = True

    def _on_scaler(self, _: None, scaler: Any, *__: Any) -> None:
        self._scaler = weakref.ref(scaler)

    def _before_grad(self, outputs: Any, *arguments: Any, **__: Any) -> None:
        """`autograd.grad` is the backward pass of a script that has no other.

        One that builds a graph, or is for an input, serves a penalty or an attack.
        """
        if self._calls_backward or self._depth:
            self._depth += self._is_in_grad
            return
        builds_a_graph, inputs = arguments[2:4]
        torch = self._torch
        kinds = (torch.nn.Parameter,) if self._has_optimizer else (torch.nn.Parameter, torch.Tensor)
        if _is_in_func_grad(torch):  # which always builds one, and wraps its tensors
            outputs, is_for_weights = [_unwrapped(torch, output) for output in outputs], True
        else:
            is_for_weights = any(type(x) in kinds and x.is_leaf for x in inputs)
            is_for_weights &= not builds_a_graph
        if is_for_weights and all(type(x) is torch.Tensor for x in outputs):  # and no compiler's
            self._is_in_grad = True
            with torch._C._DisableFuncTorch():
                self._enter(outputs)

    def _after_grad(self, outcome: Any, *_: Any, **__: Any) -> None:
        if self._is_in_grad:
            self._is_in_grad = self._depth > 1
            with self._torch._C._DisableFuncTorch():
                self._after_backward(outcome)

    def _before_backward(self, tensors: Any = None, *_: Any, **__: Any) -> None:
        self._calls_backward |= not self._depth
        self._enter(tensors)

    def _enter(self, tensors: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # activation checkpointing
            return
        self._steps.begin_update()
        self._recorder.pulse.slots[BACKWARDS] += 1
        self._has_gradients = self._takes_gradients = True
        self._passes += 1
        is_one = isinstance(tensors, (list, tuple)) and len(tensors) == 1
        self._take(tensors[0] if is_one else tensors)

    @property
    def is_in_backward(self) -> bool:
        return self._depth > 0

    def refuse(self, loss: Any) -> None:
        """Count a bad loss as this step's, though the script takes no gradient of it."""
        self._take(loss)
        self._last_loss = None
        self._flush()

    def is_update_overdue(self) -> bool:
        """Whether so many gradients have always led to one. GradScaler sees to its own."""
        is_scaled = getattr(self._scaler(), "_scale", None) is not None
        return 0 < self._most_passes <= self._passes and not is_scaled

    def samples_of_the_step(self) -> list[int]:
        return [index for _, batch in self._now().losses if batch for index in batch.indices]

    def has_just_used_a_bad_loss(self) -> bool:
        return self._last_loss is not None and not math.isfinite(self._last_loss)

    def _take(self, loss: Any) -> None:
        steps = self._steps
        self._last_loss = value = self._value_of(loss)
        if value is not None:
            is_bad = type(value) is float and not math.isfinite(value)
            self._now().losses.append((value, steps.batches.use(has_gone_bad=is_bad)))
            if len(self._held[-1].losses) > _MOST_HELD_BACK:
                self._flush()
        else:
            steps.batches.use()
        for listener in self.before_backward:
            listener(loss)

    def _value_of(self, loss: Any) -> Any:
        """Unscaled, and a float if it is on the host. Any other could not be read without a wait.

        None unless it is one number, or one for each sample: a wider one is a layer's output.
        """
        if not (isinstance(loss, self._torch.Tensor) and loss.is_floating_point()):
            return None
        loss = getattr(loss, "_local_tensor", loss)
        if (size := loss.numel()) != 1:
            if loss.ndim != 1 or not size:
                return None
            loss = loss.detach().float().mean()
        scale = getattr(self._scaler(), "_scale", None)
        if scale is not None and scale.device == loss.device:
            loss = loss.detach() / scale
        if type(loss) is self._torch.Tensor and loss.is_cpu:
            return loss.item()
        return loss.detach().clone()  # the script may go on to reduce it over the ranks in place

    def _after_backward(self, outcome: Any, *_: Any, **__: Any) -> None:
        self._depth -= 1
        if not (self._depth or self._has_optimizer or isinstance(outcome, BaseException)):
            self._steps.complete()  # the script updates its weights by hand

    def _after_scaled_update(self, _: Any, __: Any, optimizer: Any, *___: Any, **____: Any) -> None:
        if self._has_gradients:
            self._after_update(optimizer)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self.weights.add(optimizer)
        if self._has_gradients or not self._takes_gradients:
            self._has_gradients = False
            self._passes, self._most_passes = 0, max(self._passes, self._most_passes)
            step = self._now()
            step.canary, step.rate = self.weights.canary(optimizer), self.weights.rate()
            self._steps.complete()
        else:
            self._recorder.progress()

    def _now(self) -> _HeldBack:
        if not self._held or self._held[-1].step != self._steps.count:
            self._held.append(_HeldBack(self._steps.count, time.time()))
        return self._held[-1]

    def _flush(self) -> None:
        held, self._held = self._held, []
        if not held:
            return
        scalars = [loss for step in held for loss, _ in step.losses]
        scalars += [step.canary[1] for step in held if step.canary]
        try:
            values = dict(zip(map(id, scalars), read_scalars(self._torch, scalars), strict=True))
            spoiled = None if self._steps.is_spoiled else self.weights.spoiled()
        except RuntimeError:
            if self._recorder.record.death:  # a device that has failed gives nothing back
                return
            raise
        readings = [
            StepReading(s.step, [(values[id(x)], batch) for x, batch in s.losses], s.time, s.rate)
            for s in held
        ]
        for step, reading in zip(held, readings, strict=True):
            self._steps.read(reading)
            if (
                spoiled is not None
                and step.canary
                and not math.isfinite(values[id(step.canary[1])])
            ):
                self._steps.spoil(reading, self.weights.name_of(step.canary[0]()))
        if spoiled is not None:
            self._steps.spoil(readings[-1], self.weights.name_of(spoiled), since=self._finite_after)
        self._finite_after = self._steps.count - 1


def _is_in_func_grad(torch: Any) -> bool:
    """In one `torch.func.grad`, which may be under a `vmap`."""
    transforms = [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()]
    return [name for name in transforms if name != "Vmap"] == ["Grad"] == transforms[-1:]


def _unwrapped(torch: Any, tensor: Any) -> Any:
    functorch = torch._C._functorch
    while isinstance(tensor, torch.Tensor) and functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor
