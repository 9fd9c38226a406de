"""Watches the compiled calls of healthy JAX steps, for bad indices and for recompilation."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from errdiag._failure import Location
from errdiag._scan.steps.arrays import kind_of
from errdiag._scan.steps.for_jax import hooks
from errdiag._scan.steps.for_jax.probe import Extremes, Probe
from errdiag._scan.steps.recompiles import Recompiles
from errdiag._scan.steps.sites import Site, current_frames
from errdiag._stacks import is_user_file
from errdiag._text import one_line

_EAGER_LOOPS = ("scan", "while", "cond")


@dataclass(frozen=True)
class Suspicion:
    """An index was out of range. It may yet be masked."""

    site: Site
    below: int
    above: int


class JaxWatch:
    def __init__(self, recompiles: Recompiles, caveats: dict[str, str]) -> None:
        self._recompiles, self._caveats = recompiles, caveats
        self._probes: weakref.WeakKeyDictionary[Any, Probe] = weakref.WeakKeyDictionary()
        self._is_watched: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._pending: list[tuple[Probe, Extremes, list[Location]]] = []
        self._thread: int | None = None  # the step's, while it runs
        self._probing: int | None = None  # the same, while the calls are our own
        hooks.observe_compiled_calls(hooks.CallObserver(self._before, self._compiled))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._pending = []
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None

    def suspicions(self) -> list[Suspicion]:
        """Those of the last step."""
        return [
            Suspicion(Site.of([*probe.places[number].frames(), *frames]), -int(below), int(above))
            for probe, extremes, frames in self._pending
            for number, (below, above) in jax.device_get(extremes).items()
            if below or above
        ]

    def _before(self, call: hooks.CompiledCall) -> bool:
        if self._probing == threading.get_ident():
            return False
        try:
            if call.jaxpr not in self._is_watched:
                self._is_watched[call.jaxpr] = Probe.is_needed(call.jaxpr)
            if self._is_watched[call.jaxpr] and self._thread == threading.get_ident():
                self._probing = self._thread
                self._probe(call)
        except Exception as error:
            self._is_watched[call.jaxpr] = False
            reason = f"{type(error).__name__}: {one_line(str(error)):.100}"
            self._caveats[call.name] = f"Indices out of range in {call.name} ({reason})."
        finally:
            if self._probing == threading.get_ident():
                self._probing = None
        return self._is_watched[call.jaxpr]

    def _probe(self, call: hooks.CompiledCall) -> None:
        if any(kind_of(operand) == "jax" and operand.is_deleted() for operand in call.operands):
            return  # the call is about to fail, in JAX's own words
        if call.jaxpr not in self._probes:
            self._probes[call.jaxpr] = Probe(call.jaxpr, call.operands)
        probe, frames = self._probes[call.jaxpr], current_frames()
        extremes = probe(call.operands)
        self._pending.append((probe, extremes, frames))
        while probe.unchecked:
            if where := Site.of([*probe.unchecked.pop().frames(), *frames]).text:
                self._caveats[where] = f"The indices that the model itself computes at {where}."
        if not probe.operands_used and not any(pair.any() for pair in extremes.values()):
            self._is_watched[call.jaxpr] = False

    def _compiled(self, call: hooks.CompiledCall) -> None:
        if self._thread != threading.get_ident() or self._probing:
            return
        try:
            if function := _function_of(call):
                self._recompiles.compiled(function, call.signature())
        except Exception as error:
            self._caveats["recompile"] = f"Recompilation ({type(error).__name__}: {error})."


def _function_of(call: hooks.CompiledCall) -> Location | None:
    """JAX's own functions are compiled for every shape, and that is no fault of the user's."""
    definition = call.definition()
    if definition and is_user_file(definition.file):
        return definition
    is_jax = definition and definition.file.startswith(jax.__path__[0])
    if is_jax and call.name not in _EAGER_LOOPS:
        return None
    caller = next(iter(Site.of(current_frames()).stack), definition)
    return caller and Location(caller.file, caller.line, call.name)
