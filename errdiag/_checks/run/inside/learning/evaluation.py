"""`train-mode-eval`: dropout or batch statistics at work in a pass that trains nothing.

A module hook would make torch.compile compile again, and a patched function would break
TorchScript. So a profile function listens, for one batch of a few passes, and not in compiled code.
"""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from errdiag._checks.run.inside.frames import variables_of
from errdiag._checks.run.inside.learning.passes import Pass, Passes
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._core.failure import Failure
from errdiag._core.text import encodable
from errdiag._learning.for_torch import tensors
from errdiag._learning.for_torch.watch import TorchWatch
from errdiag._learning.verdicts import Symptom, Symptoms

_INSPECTIONS_EACH, _INSPECTIONS = 2, 8
_MOST_BATCHES = 3  # a loader may be read ahead
_MOST_EVENTS = 40_000
_MODULE_CALL = "_call_impl"
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_COMPILER = f"{os.sep}_dynamo{os.sep}"
#: In the name of a function that leaves them on by design.
_MEANT = re.compile(r"(?i)(?<![a-z])(?:mcd?|bn)(?![a-z])|monte|uncertain|bayes|calib|adapt|stats")
_NO_FLAG = re.compile(r"dropout\w*\([^(),]*(?:,[^(),]*)?\)")


@dataclass
class _Sighting:
    failure: Failure
    call: tuple[int, int]  # the id of the layer, and the number of the model's call
    has_gradients: bool


class Evaluation:
    def __init__(
        self,
        recorder: Recorder,
        passes: Passes,
        verdicts: Callable[[], Symptoms],
        watch: Callable[[], TorchWatch],
    ) -> None:
        self._recorder, self._verdicts, self._watch = recorder, verdicts, watch
        self._torch = torch = sys.modules["torch"]
        functions = (getattr(torch.nn.functional, name, None) for name in _DROPOUTS)
        self._dropouts = {function.__code__ for function in functions if function}
        self._batch_norm = torch.nn.functional.batch_norm.__code__
        self._guarded = guarded = recorder.hooks("The model's mode in evaluation").guarded
        self._pass: Pass | None = None  # the one that is being inspected
        self._sighting: _Sighting | None = None
        self._reported: Pass | None = None  # since the last backward pass
        self._trained: Pass | None = None
        self._inspections = self._events = 0
        self._calls = self._depth = 0  # of modules: the outermost so far, and those under way
        self._profile = self._hear  # one object, to know it again
        passes.on_batch.append(guarded(self._on_batch))
        passes.on_backward.append(guarded(self._on_backward))
        recorder.on_flush.append(guarded(self._conclude))
        recorder.on_fork.append(self._stop_listening)

    def _on_batch(self, this: Pass) -> None:
        if this.loader.is_trained_on:
            self._trained = this
        if this is self._pass:
            if self._calls or this.batches > _MOST_BATCHES:
                self._stop_listening()
            return
        self._conclude()
        self._pass = None
        if this.batches > 1 or this.loader.is_trained_on or not self._watch().updates.count:
            return
        if self._reported and self._reported.loader is this.loader:
            self._verdicts().set(_topic(this), None)  # several passes are samples of a posterior
        elif this.loader.inspections < _INSPECTIONS_EACH and self._inspections < _INSPECTIONS:
            this.loader.inspections += 1
            self._inspections += 1
            if sys.getprofile() is None and _topic(this) not in self._verdicts().standing:
                self._pass = this
                self._events = self._calls = self._depth = 0
                sys.setprofile(self._profile)

    def _on_backward(self) -> None:
        if self._pass:
            self._conclude()
            self._pass = self._sighting = None
        self._reported = None

    def _conclude(self) -> None:
        """Report what was seen, if the pass has proved to be an evaluation."""
        self._stop_listening()
        for frame, _ in traceback.walk_stack(sys._getframe()) if self._pass else ():
            variables_of(frame)  # to drop the copies that Python makes for a profile function
        this, sighting, self._sighting = self._pass, self._sighting, None
        if not (this and sighting) or this.loader.is_trained_on:
            return
        is_whole = this.source.is_exhausted and not this.backwards
        if sighting.has_gradients:  # the batches may have been gathered into one loss
            is_evaluation = is_whole and self._trained is not None
        else:
            is_evaluation = is_whole or this.batches > _MOST_BATCHES
        if is_evaluation:
            self._reported = this
            self._verdicts().set(_topic(this), Symptom(sighting.failure, this.step))

    def _stop_listening(self) -> None:
        if sys.getprofile() is self._profile:
            sys.setprofile(None)

    def _hear(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        if self._events > _MOST_EVENTS:
            self._stop_listening()
        elif event == "call":
            code = frame.f_code
            if code in self._dropouts or code is self._batch_norm:
                self._guarded(self._on_layer)(frame)
            elif code.co_name == _MODULE_CALL:
                self._calls += not self._depth
                self._depth += 1
            elif _COMPILER in code.co_filename and code.co_name in ("compile_wrapper", "__call__"):
                self._stop_listening()
                self._recorder.not_checked("The model's mode in an evaluation that is compiled.")
        elif event == "return" and frame.f_code.co_name == _MODULE_CALL:
            self._depth -= 1

    def _on_layer(self, frame: FrameType) -> None:
        given, is_norm = frame.f_locals, frame.f_code is self._batch_norm
        changes = given["running_mean"] is not None and given["momentum"] if is_norm else given["p"]
        if not (given["training"] and changes and frame.f_back):
            return
        callers = [caller for caller, _ in traceback.walk_stack(frame.f_back)]
        calls = (caller for caller in callers if caller.f_code.co_name == _MODULE_CALL)
        modules = [variables_of(caller)["self"] for caller in calls]
        if not modules:
            return
        call = id(modules[0]), self._calls
        if self._sighting is None:
            if any(_MEANT.search(caller.f_code.co_name) for caller in callers):
                self._stop_listening()
            elif failure := self._describe(modules, is_norm=is_norm):
                self._sighting = _Sighting(failure, call, self._torch.is_grad_enabled())
        elif not is_norm and call[0] == self._sighting.call[0] and call != self._sighting.call:
            self._sighting = None  # one batch that is run again and again gives a spread
            self._stop_listening()

    def _describe(self, modules: list[Any], *, is_norm: bool) -> Failure | None:
        """None for a teacher, for one of a GAN's two, or for a layer that was turned on alone."""
        layer, model = modules[0], modules[-1]
        own = set(map(id, model.parameters()))
        optimizers = self._watch().optimizers_at_work()
        if not optimizers or any(
            own.isdisjoint(map(id, tensors.weights_of(o))) for o in optimizers
        ):
            return None
        locations = self._verdicts().here()
        source = locations[0].source or "" if locations else ""
        lacks_flag = not layer.training and bool(_NO_FLAG.search(source)) and "train" not in source
        if not (model.training or lacks_flag):
            return None
        path = next((name for name, module in model.named_modules() if module is layer), "")
        name = encodable(f"{path} ({type(layer).__name__})" if path else type(layer).__name__)
        does = "updates its running statistics" if is_norm else "drops values"
        return Failure(
            "train-mode-eval",
            f"{name} {does} in a pass over {self._pass and self._pass.source.name} that trains "
            "nothing",
            locations=locations,
            hint="F.dropout is on by default: pass training=self.training." if lacks_flag else None,
            kind="batch statistics" if is_norm else "dropout",
            phase="evaluation",
        )


def _topic(this: Pass) -> str:
    return f"train-mode-eval {this.source.name}"
