"""Follows a PyTorch job operation by operation, and tells where its fault was made."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from errdiag._checks.run.inside import step_errors
from errdiag._checks.run.inside.batches import Batch
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.pulse import FETCHING, PROGRESS
from errdiag._checks.run.records import NON_FINITE, RunFault
from errdiag._checks.steps.findings import Findings
from errdiag._checks.steps.judge import Spoiled
from errdiag._checks.steps.replay import spoiled_in
from errdiag._diagnose.capture import live_frames
from errdiag._diagnose.classify import mentions_non_finite
from errdiag._nan.numpy_events import NumPyEvents
from errdiag._nan.provenance import Origin, ReplayStopped
from errdiag._nan.suspects import Rows, Suspect
from errdiag._nan.tracers import Tracers
from errdiag._probes.patching import Callback, Hooks
from errdiag._values.arrays import is_inexact, to_float
from errdiag._values.non_finite import count_non_finite
from errdiag._values.objects import leaves_of


class Tracing:
    """It stays on until the process ends. `on_fault` is called once a NaN is recorded.

    The tracers' steps are *passes* here: each ends with a backward pass or an update.
    """

    def __init__(self, parts: Parts, hooks: Hooks, on_fault: Callable[[], None]) -> None:
        assert parts.torch_steps
        self._parts, self._recorder, self._steps = parts, parts.recorder, parts.steps
        self._weights, self._hooks, self._on_fault = parts.torch_steps.weights, hooks, on_fault
        self.is_on = True
        self._findings = Findings(parts.recorder.plan.depth)
        self._tracers = Tracers([], NumPyEvents(), self._tick, self._shield)
        self._batches: list[Batch] = []
        self._passes: list[tuple[int, Batch | None]] = [(self._steps.count, None)]
        self._early: RunFault | None = None  # a bad loss before the step that was asked for
        self._loss: float | None = None
        parts.torch_steps.before_backward.append(hooks.guarded(self._before_backward))
        parts.torch_steps.on_refused_gradient.append(hooks.guarded(self._on_refused_gradient))
        hooks.around(torch.autograd, "backward", after=self._after_backward)
        hooks.around(sys, "exit", before=self._on_exit)
        parts.deaths.explainers.insert(0, hooks.guarded(self._explain))
        self._active = contextlib.ExitStack()
        # An optimizer's step, and so this call, may be in compiled code.
        torch.compiler.disable(self._active.enter_context)(self._tracers.active([], 0))

    def add_batch(self, batch: Batch, data: Any) -> None:
        leaves, number = leaves_of(data, in_bulk=False), len(self._batches)
        self._batches.append(batch)
        rows = Rows(number, len(batch.indices)) if batch.indices else Rows.of(leaves, number)
        self._tracers.add_batch(leaves, rows)

    def after_step(self) -> None:
        if self._steps.is_spoiled and (weight := self._weights.spoiled()) is not None:
            local = getattr(weight, "_local_tensor", weight)
            spoiled = Spoiled("state", self._weights.name_of(weight), count_non_finite([local])[0])
            self._report(self._early or self._fault(local, spoiled))
        self._next_pass()

    def _tick(self) -> None:
        """A traced step may take longer than --stall allows a plain one."""
        self._recorder.pulse.slots[PROGRESS] += 1

    def _shield(self, function: Callback) -> Callback:
        """What a dataset computes is left alone, and reaches the tracer as the batch."""

        def unless_stopped(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except ReplayStopped as stop:
                raise RuntimeError(stop) from None

        is_on = self.is_on and not self._recorder.pulse.slots[FETCHING]
        return self._hooks.guarded(unless_stopped) if is_on else lambda *_: None

    def _next_pass(self) -> None:
        self._passes.append((self._steps.count, None))
        self._tracers.begin(len(self._passes) - 1)

    def _before_backward(self, loss: Any) -> None:
        self._passes[-1] = (self._steps.count, self._steps.batches.last_used())
        loss = getattr(loss, "_local_tensor", loss)
        if is_inexact(loss):
            self._loss = to_float(loss)
            if fault := self._bad_loss(loss):
                if self._steps.count >= (self._recorder.plan.trace_step or 0):
                    self._report(fault)
                self._early = self._early or fault

    def _on_refused_gradient(self, weight: Any) -> None:
        if self._steps.count >= (self._recorder.plan.trace_step or 0):
            local = getattr(weight.grad, "_local_tensor", weight.grad)
            path = f"{self._weights.name_of(weight)}.grad"
            self._report(self._fault(local, Spoiled("state", path, count_non_finite([local])[0])))

    def _after_backward(self, *_: Any, **__: Any) -> None:
        if torch._C._current_autograd_node() is None:  # else it is activation checkpointing's
            self._next_pass()

    def _on_exit(self, code: object = None) -> None:
        """A script may test its loss, and leave before the backward pass."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        for loss in spoiled_in(frames, only_the_loss=True) if code else ():
            self._loss = to_float(loss)
            if fault := self._bad_loss(loss):
                self._recorder.record.death = None
                self._report(fault)

    def _bad_loss(self, loss: Any) -> RunFault | None:
        count = count_non_finite([loss])[0]
        return self._fault(loss, Spoiled("loss", "", count)) if any(count) else None

    def _origin(self, value: Any) -> Origin | None:
        origin = self._tracers.origin(value)
        is_distributed = (self._recorder.record.world_size or 1) > 1
        if is_distributed and (origin is None or (origin.is_given and origin.is_nan)):
            # It came out of a collective, which this rank or another has put it into.
            assert self._tracers.torch
            origin = self._tracers.torch.sent()
            return None if origin is None or origin.is_given else origin
        return origin

    def _fault(self, value: Any, spoiled: Spoiled) -> RunFault | None:
        if (origin := self._origin(value)) is None:
            return None
        step, batch = self._passes[origin.step or 0]
        if origin.source == "batch" and origin.rows is None:
            step = self._steps.count - (spoiled.role == "state")
        reached = spoiled
        if spoiled.role == "loss" and step < self._steps.count and origin.through_backward:
            reached = spoiled._replace(role="state", path="a weight")  # one updated by hand
        failure = self._findings.located(replace(origin, step=None), reached, [spoiled], self._loss)
        batch = self._batch_of(origin.rows) or batch
        fault = step_errors.on_batch(failure, batch)
        if failure.phase == "update" and not fault.samples:
            used = (b for at, b in self._passes if at == step and b)
            fault.samples = [index for each in used for index in each.indices]
        return replace(fault, step=step)

    def _batch_of(self, rows: Rows | None) -> Batch | None:
        return self._batches[rows.batch] if rows else None

    def _report(self, fault: RunFault | None) -> None:
        if fault:
            self._recorder.flush()
            self._recorder.add_fault(NON_FINITE, fault)
            self._on_fault()

    def _explain(self, chain: list[BaseException]) -> RunFault | None:
        error, tracer = chain[0], self._tracers.torch
        frames = list(live_frames(error))
        modules = (str(frame.f_globals.get("__name__")) for frame in frames)
        if tracer is None or any(name.startswith("torch.utils.data") for name in modules):
            return None
        suspect = tracer.culprits.behind(error)
        is_for_a_nan = mentions_non_finite(self._parts.deaths.describe(error))
        origins = filter(
            None, map(self._origin, spoiled_in(frames, only_the_loss=not is_for_a_nan))
        )
        origin = next((origin for origin in origins if not origin.is_given), None)
        if origin and not (suspect and suspect.sentence):
            suspect = Suspect(origin.rows)
        elif suspect is None or not suspect.sentence:
            # The traceback may know the field and the limit, as for `one_hot`.
            told = step_errors.explain(self._parts, chain)
            if suspect is None or (told and told.is_pinned):
                return told
        batch = self._batch_of(suspect.rows) or self._parts.deaths.batch_of(error)
        fault = step_errors.fault_of(self._parts, error, suspect, batch)
        if origin:
            context = {**fault.failure.context, **self._findings.birth(replace(origin, step=None))}
            fault.failure = replace(fault.failure, context=context)
        return fault
