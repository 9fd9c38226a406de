"""Records how a process ends: by an exception, by an exit code, or in good order.

Each of these is provisional, as a script may catch it: `Recorder.progress` takes it back.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from errdiag._checks.run.inside.batches import Batch
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.inside.steps import Steps
from errdiag._checks.run.records import THREAD, RunFault
from errdiag._core.failure import Failure, Location
from errdiag._diagnose.stacks import choose_locations

_MOST_SIGNALLED = 256


class Deaths:
    def __init__(self, recorder: Recorder, steps: Steps) -> None:
        self._recorder, self._steps = recorder, steps
        #: Each gets an exception and its causes, and may know a better account of them.
        self.explainers: list[Callable[[list[BaseException]], RunFault | None]] = []
        self.on_death: list[Callable[[], None]] = []
        self.on_goodbye: list[Callable[[], None]] = []
        self._told: object = None  # the identity of the exception that was last recorded
        self._hooks = hooks = recorder.hooks("How the processes ended")
        # The event comes whichever hook the script has installed to print the exception.
        recorder.listen("sys.excepthook", hooks.guarded(lambda _, __, error, ___: self.die(error)))
        for event in ("os.kill", "os.killpg"):
            recorder.listen(event, hooks.guarded(self._on_kill))
        atexit.register(hooks.guarded(self._say_goodbye))
        hooks.around(sys, "exit", before=self._on_exit)
        hooks.around(os, "_exit", before=self._on_abrupt_exit)
        hooks.when_imported("threading", self._watch_threads)
        hooks.when_imported("multiprocessing.process", self._watch_children)

    def _watch_threads(self, threading: Any) -> None:
        self._hooks.around(threading, "excepthook", before=self._on_dead_thread)

    def _watch_children(self, process: Any) -> None:
        self._hooks.around(process.BaseProcess, "run", failed=lambda error, _: self.die(error))

    def describe(self, error: BaseException) -> Failure:
        from errdiag._diagnose.capture import failure_from_exception, live_frames
        from errdiag._diagnose.context import context_of

        failure = failure_from_exception(error, self._recorder.plan.depth)
        return replace(failure, context=context_of(live_frames(error)))

    def die(self, error: BaseException) -> None:
        """Record `error` as what this process dies of."""
        # torch raises from its handler when a worker dies, which would cut this account short.
        handler = signal.getsignal(signal.SIGCHLD) if _is_the_main_thread() else None
        if not callable(handler):
            return self._die(error)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            return self._die(error)
        finally:
            signal.signal(signal.SIGCHLD, handler)

    def _die(self, error: BaseException) -> None:
        from errdiag._diagnose.capture import chain_of

        if isinstance(error, SystemExit) or self._recorder.record.is_worker:
            return
        known = self._recorder.record.death
        if known and self._told in map(identity_of, chain_of(error)):
            # It may have been heard of on its way out, before it had passed the outer frames.
            inner, locations = known.failure.locations, self.describe(error).locations
            if locations[: len(inner)] == inner != locations:
                self.record(replace(known, failure=replace(known.failure, locations=locations)))
            return
        self._told = identity_of(error)
        # What follows may be slow, and a launcher ends the other ranks as soon as one has failed.
        fault = RunFault(failure=self.describe(error), time=time.time())
        self.record(fault)
        self.record(self.explained(error, fault))
        for listener in self.on_death:
            listener()
        self._recorder.flush()

    def explained(self, error: BaseException, fault: RunFault) -> RunFault:
        """A better account of `error` than `fault`, its plain one, such as one with its samples."""
        from errdiag._diagnose.capture import chain_of

        chain = chain_of(error)
        if better := next(filter(None, (explain(chain) for explain in self.explainers)), None):
            return replace(better, time=fault.time)
        if batch := self.batch_of(error):
            context = {**fault.failure.context, "dataset": batch.source}
            failure = replace(fault.failure, context=context, phase=phase_of(error))
            return replace(fault, failure=failure, samples=list(batch.indices))
        return fault

    def batch_of(self, error: BaseException) -> Batch | None:
        from errdiag._diagnose.capture import live_frames

        in_model, in_loop = phase_of(error) in ("forward", "backward"), self.is_in_the_loop(error)
        return self._steps.batches.held_by(live_frames(error), in_model=in_model, in_loop=in_loop)

    def is_in_the_loop(self, error: BaseException) -> bool:
        """Whether it came on the way from asking for a batch to taking its gradients."""
        places = traceback.walk_tb(error.__traceback__)
        lines = ((self._steps.loop.get(frame.f_code), line) for frame, line in places)
        return any(loop and min(loop) <= line <= max(loop) for loop, line in lines)

    def record(self, fault: RunFault) -> None:
        self._recorder.record.death = replace(fault, step=self._steps.current)
        self._recorder.write()

    def _on_exit(self, code: object = None) -> None:
        """Hydra, Lightning and `mp.spawn` print an exception, and exit from its handler."""
        if not code or self._recorder.record.is_worker or not _is_the_main_thread():
            return
        error = sys.exc_info()[1]
        if error and not isinstance(error, SystemExit):
            self.die(error)
        elif not self._recorder.record.death:
            status = code if isinstance(code, int) else 1
            message = f"Exited with code {status}" + ("." if status is code else f": {code}")
            frames = traceback.walk_stack(sys._getframe())
            stack = (Location(f.f_code.co_filename, at, f.f_code.co_name) for f, at in frames)
            locations = choose_locations(stack, self._recorder.plan.depth)
            failure = Failure("crash", message, locations=locations, kind=f"exit {status}")
            self.record(RunFault(failure=failure, time=time.time()))

    def _on_abrupt_exit(self, status: int) -> None:
        if self._recorder.stacks is not None:  # else it is a fork that was never heard of
            self._on_exit(status)
            self._say_goodbye()

    def _on_dead_thread(self, arguments: Any) -> None:
        if (
            isinstance(arguments.exc_value, Exception)
            and THREAD not in self._recorder.record.faults
        ):
            failure = replace(self.describe(arguments.exc_value), severity="warning")
            fault = RunFault(failure=failure, time=time.time(), step=self._steps.current)
            self._recorder.add_fault(THREAD, fault)

    def _on_kill(self, pid: int, number: int) -> None:
        record = self._recorder.record
        is_clean_up = pid != record.pid or record.has_signalled
        if number and is_clean_up and self._recorder.stacks is not None:
            record.has_signalled = [*record.has_signalled, pid][-_MOST_SIGNALLED:]
            self._recorder.write()

    def _say_goodbye(self) -> None:
        if self._recorder.stacks is not None:
            for listener in self.on_goodbye:
                listener()
            self._recorder.flush()
            self._recorder.record.has_said_goodbye = True
            self._recorder.write()


def _is_the_main_thread() -> bool:
    threading = sys.modules.get("threading")
    return threading is None or threading.current_thread() is threading.main_thread()


def identity_of(error: BaseException) -> object:
    """With no reference, which would keep its tensors. The next error is often given its id."""
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return id(error), places[-1:]


def phase_of(error: BaseException) -> str | None:
    """The part of the step that the innermost of PyTorch's own frames belongs to."""
    phases = {
        "torch.autograd": "backward",
        "torch.nn.modules": "forward",
        "torch.nn.functional": "forward",
        "torch.optim": "update",
    }
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = (str(frame.f_globals.get("__name__")) for frame in reversed(frames))
    return next((phases[p] for module in modules for p in phases if module.startswith(p)), None)
