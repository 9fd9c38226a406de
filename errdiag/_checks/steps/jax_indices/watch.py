"""Watches the compiled calls of healthy JAX steps, for bad indices and for recompilation."""

from __future__ import annotations

import contextlib
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import jax

from errdiag._checks.steps.jax_indices.probe import Extremes, Probe
from errdiag._checks.steps.jax_indices.self_check import cannot_check, what_cannot_be_checked
from errdiag._checks.steps.recompiles import Recompiles
from errdiag._core.failure import Failure, Location
from errdiag._core.text import one_line
from errdiag._diagnose.stacks import is_user_file
from errdiag._nan.for_jax.broadcasts import find_broadcasts
from errdiag._nan.for_jax.hooks import calls, executables
from errdiag._nan.sites import Site, current_frames
from errdiag._values.arrays import kind_of


@dataclass(frozen=True)
class Suspicion:
    """An index was out of range. It may yet be masked."""

    site: Site
    below: int
    above: int


class JaxWatch:
    def __init__(
        self, recompiles: Recompiles, caveats: dict[str, str], stepping: set[int], depth: int
    ) -> None:
        self._depth = depth
        self._broadcasts: list[Failure] = []
        self._recompiles, self._caveats, self._stepping = recompiles, caveats, stepping
        self._probes: weakref.WeakKeyDictionary[Any, Probe] = weakref.WeakKeyDictionary()
        self._is_watched: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.pending: list[tuple[Probe, Extremes, list[Location]]] = []  # of one step
        self._probing: int | None = None  # the step's thread, while the calls are our own
        self._is_checked = False
        self._observer = calls.CallObserver(self._before, self._compiled, self._unseen)
        executables.prepare()
        calls.observe_compiled_calls(self._observer)

    def suspicions(self) -> list[Suspicion]:
        """Those of the last step."""
        try:
            self._check_the_hooks()
            return [
                Suspicion(Site.of([*probe.places[at].frames(), *frames]), -int(below), int(above))
                for probe, extremes, frames in self.pending
                for at, pair in extremes.items()
                for below, above in [pair.tolist()]
                if below or above
            ]
        except Exception as error:
            self._caveats["indices"] = cannot_check("Indices out of range", error)
            return []

    def take_broadcasts(self) -> list[Failure]:
        """Those in the functions that have been met since the last call."""
        found, self._broadcasts = self._broadcasts, []
        return found

    def _check_the_hooks(self) -> None:
        """Not before JAX has run: the user's code may yet configure it, or never use it."""
        if not self._is_checked and calls.has_run():
            self._is_checked = True
            self._caveats.update({line: line for line in what_cannot_be_checked()})
            calls.observe_compiled_calls(self._observer)

    def _before(self, call: calls.CompiledCall) -> bool:
        if self._probing == threading.get_ident():
            return False
        try:
            if call.jaxpr not in self._is_watched:
                self._is_watched[call.jaxpr] = Probe.is_needed(call.jaxpr)
                self._broadcasts += find_broadcasts(call.jaxpr, self._depth)
            if self._is_watched[call.jaxpr] and threading.get_ident() in self._stepping:
                self._probing = threading.get_ident()
                self._probe(call)
            return self._is_watched[call.jaxpr]
        except Exception as error:
            if any(kind_of(operand) == "jax" and operand.is_deleted() for operand in call.operands):
                return True  # the call is about to fail, in JAX's own words
            with contextlib.suppress(TypeError):  # the error may be that it cannot be a key
                self._is_watched[call.jaxpr] = False
            reason = f"{type(error).__name__}: {one_line(str(error)):.100}"
            self._caveats[call.name] = f"Indices out of range in {call.name} ({reason})."
            return False
        finally:
            if self._probing == threading.get_ident():
                self._probing = None

    def _unseen(self, what: str) -> None:
        if threading.get_ident() in self._stepping:
            self._caveats[what] = f"Indices out of range in {what}."

    def _probe(self, call: calls.CompiledCall) -> None:
        if call.jaxpr not in self._probes:
            self._probes[call.jaxpr] = Probe(call.jaxpr, call.operands)
        probe, frames = self._probes[call.jaxpr], current_frames()
        extremes = probe(call.operands)
        self.pending.append((probe, extremes, frames))
        while probe.unchecked:
            if where := Site.of([*probe.unchecked.pop().frames(), *frames]).text:
                self._caveats[where] = f"The indices that the model itself computes at {where}."
        while probe.opaque:
            where = Site.of([*probe.opaque.pop().frames(), *frames]).text
            self._unseen("an exported function" + (f", called at {where}" if where else ""))
        if not probe.operands_used and not any(pair.any() for pair in extremes.values()):
            self._is_watched[call.jaxpr] = False

    def _compiled(self, call: calls.CompiledCall) -> None:
        if threading.get_ident() not in self._stepping or self._probing:
            return
        try:
            if function := _function_of(call):
                self._recompiles.compiled(function, call.signature())
        except Exception as error:
            self._caveats["recompile"] = cannot_check("Recompilation", error)


def _function_of(call: calls.CompiledCall) -> Location | None:
    """JAX's own functions are compiled for every shape, and that is no fault of the user's."""
    definition = call.definition()
    if definition and is_user_file(definition.file):
        return definition
    is_jax = definition and definition.file.startswith(jax.__path__[0])
    if is_jax and not call.is_a_loop():
        return None
    caller = next(iter(Site.of(current_frames()).stack), definition)
    return caller and Location(caller.file, caller.line, call.name)
