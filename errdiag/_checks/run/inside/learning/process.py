"""One process's rules: what feeds them, and how their verdicts get into its record."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from errdiag._checks.run.inside.for_jax import checks
from errdiag._checks.run.inside.frames import variables_of
from errdiag._checks.run.inside.learning.evaluation import Evaluation
from errdiag._checks.run.inside.learning.labels import Labels
from errdiag._checks.run.inside.learning.order import Order
from errdiag._checks.run.inside.learning.passes import Passes
from errdiag._checks.run.inside.learning.ranks import Ranks
from errdiag._checks.run.inside.parts import Parts
from errdiag._checks.run.inside.steps import StepReading
from errdiag._checks.run.learning_records import NEVER_MOVED, OVERFLOW_HINT, TENTATIVE
from errdiag._checks.run.records import RunFault
from errdiag._diagnose.stacks import is_user_file
from errdiag._learning import stillness
from errdiag._learning.for_torch.by_hand import ByHand
from errdiag._learning.for_torch.watch import TorchHooks, TorchWatch
from errdiag._learning.losses import LossWatch
from errdiag._learning.memory import MemoryWatch
from errdiag._learning.verdicts import Symptom, Symptoms

if TYPE_CHECKING:
    from errdiag._learning.states import StateWatch


class ProcessWatch:
    _only: ClassVar[ProcessWatch | None] = None

    @classmethod
    def of(cls, parts: Parts) -> ProcessWatch:
        cls._only = cls._only or cls(parts)
        return cls._only

    def __init__(self, parts: Parts) -> None:
        self._parts, self._recorder = parts, parts.recorder
        self._followed: set[str] = set()
        self._begin()
        hooks, steps = self._recorder.hooks, parts.steps
        self._recorder.on_fork.append(self._begin)
        steps.on_reading.append(hooks("Whether the loss diverges").guarded(self._on_reading))
        steps.on_sample.append(hooks("The growth of memory").guarded(self._on_sample))

    def _begin(self) -> None:
        steps, depth = self._parts.steps, self._recorder.plan.depth
        self._verdicts = Symptoms(lambda: steps.count, depth, self._publish)
        self._losses = LossWatch(self._verdicts)
        self._memory = MemoryWatch(self._verdicts, _variables, needs_a_holder=False)
        # A step has been counted by the time that its update is heard of here.
        self._torch = TorchWatch(self._verdicts, self._losses, counted_first=True)
        self._torch.updates.sees_the_end = True
        self._reused = Symptoms(lambda: steps.count, depth, lambda *_: self._judge_states())
        self._reuse: Any = None
        self._by_hand = ByHand(self._verdicts, self._losses)
        self._states: dict[int, tuple[Symptoms, StateWatch]] = {}

    def follow_frameworks(self) -> None:
        for name, follow in (("torch", self._follow_torch), ("jax", self._follow_jax)):
            if name in self._recorder.record.frameworks and name not in self._followed:
                self._followed.add(name)
                follow()

    def _follow_torch(self) -> None:
        recorder, steps = self._recorder, self._parts.steps
        hooks = recorder.hooks("Whether the weights learn")
        torch_hooks = TorchHooks(hooks, sys.modules["torch"], lambda: self._torch)
        torch_hooks.before_backward.append(self._before_backward)
        passes = Passes(recorder, steps, torch_hooks)
        Labels(recorder, steps)
        Ranks(recorder, steps, torch_hooks, passes)
        Order(recorder, passes, lambda: self._verdicts, lambda: self._torch)
        Evaluation(recorder, passes, lambda: self._verdicts, lambda: self._torch)

    def _before_backward(self, loss: Any) -> None:
        if not self._torch.optimizers_made:
            self._by_hand.before_backward(loss)

    def _follow_jax(self) -> None:
        guarded = self._recorder.hooks("Whether the weights learn").guarded
        checks.on_check.append(guarded(self._on_state))
        checks.on_gradient.append(guarded(self._on_gradient))
        checks.on_program.append(
            self._recorder.hooks("Shapes in the loss").guarded(self._on_program)
        )

    def _on_sample(self, count: int) -> None:
        self._memory.after_step(count)

    def _on_reading(self, reading: StepReading) -> None:
        if losses := [loss for loss, _ in reading.losses]:
            self._losses.add(reading.step, sum(losses) / len(losses))
            self._recorder.record.shared[OVERFLOW_HINT] = self._losses.hint_for_overflow()

    def _on_state(self, check: checks.StateCheck) -> None:
        """Of several step functions, one may rest by design."""
        from errdiag._checks.run.inside.for_jax import local
        from errdiag._learning.states import StateWatch

        if check.owner not in self._states:
            own = Symptoms(self._verdicts.now, self._recorder.plan.depth)
            self._states[check.owner] = own, StateWatch(own, self._losses, self._parts.steps.site)
        with local.looking():
            leaves = [*check.weights.items(), *check.others.items()]
            self._states[check.owner][1].look(check.step, leaves, check.weights.keys())
        self._judge_states()

    def _on_gradient(self, outline: Any, operands: Sequence[Any]) -> None:
        if self._reuse is None:
            from errdiag._checks.run.inside.learning.reuse import Reuse

            self._reuse = Reuse(self._reused, self._losses)
        if not self._torch.updates.count:  # else JAX may serve a model of PyTorch's
            self._reuse.before_gradient(outline, operands)

    def _judge_states(self) -> None:
        found = [own.standing.get(stillness.TOPIC) for own, _ in self._states.values()]
        verdict = found[0] if found and all(found) else self._reused.standing.get(stillness.TOPIC)
        if verdict:
            self._recorder.train()  # though it may have taken no step
        self._verdicts.set(stillness.TOPIC, verdict)

    def _on_program(self, jaxpr: Any) -> None:
        from errdiag._nan.for_jax.broadcasts import find_broadcasts

        for failure in find_broadcasts(jaxpr, self._recorder.plan.depth):
            self._verdicts.set(f"broadcast {failure.locations[0]}", Symptom(failure, None))

    def _publish(self, topic: str, verdict: Symptom | None) -> None:
        record = self._recorder.record
        if topic == stillness.TOPIC:
            record.shared[NEVER_MOVED] = bool(verdict and verdict.never_moved)
            record.shared[TENTATIVE] = bool(verdict and verdict.is_tentative)
        if verdict is None:
            record.faults.pop(topic, None)
            self._recorder.write()
        else:
            fault = RunFault(failure=verdict.failure, time=time.time(), step=verdict.step)
            self._recorder.add_fault(topic, fault)


def _variables() -> Iterator[tuple[str, Any]]:
    """Those of the user's frames that led here, and of their files."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            named = [*variables_of(frame).items(), *frame.f_globals.items()]
            yield from ((name, value) for name, value in named if not name.startswith("__"))
