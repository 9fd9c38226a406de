"""Sees each call of a compiled function: of `jit` and all that builds on it, ahead of time or not.

The calls keep JAX's fast path. Its slow one, which the first call of each executable takes, shows
us that executable and its jaxpr.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from errdiag._checks.run.inside.for_jax import checks
from errdiag._checks.run.inside.for_jax.outline import Outline, outline_of
from errdiag._checks.run.inside.for_jax.programs import CompiledProgram, names_of
from errdiag._checks.run.inside.for_jax.tape import TapedCall
from errdiag._checks.run.inside.for_jax.training import JaxSteps
from errdiag._nan.for_jax.hooks import executables, stand_ins
from errdiag._nan.for_jax.hooks.stand_ins import Arguments, Caller, Jitted, theirs

_MOST_VARIANTS = 64
_is_outside_traces = sys.modules["jax._src.core"].trace_state_clean


@dataclass
class _Variant:
    form: Any  # the tree of the arguments, and those that are static
    shapes: list[Any]
    program: CompiledProgram


@dataclass(eq=False)
class _Function:
    """What one function has been compiled to."""

    variants: list[_Variant] = field(default_factory=list)
    has_gradient: bool = False

    def find(self, form: Any, operands: Sequence[Any]) -> CompiledProgram | None:
        alike = [variant for variant in self.variants if variant.form == form]
        if len(alike) > 1:
            shapes = _shapes(operands)
            alike = [variant for variant in alike if variant.shapes == shapes] or alike
        return alike[0].program if alike else None

    def add(self, new: _Variant) -> None:
        others = [v for v in self.variants if v.shapes != new.shapes or v.form != new.form]
        self.variants = [new, *others][:_MOST_VARIANTS]
        self.has_gradient |= new.program.outline.has_gradient


@dataclass(slots=True)
class _Attempt:
    """One call, while it is under way."""

    function: _Function
    source: Any  # the user's function, for the names of its parameters
    arguments: Arguments
    call: TapedCall | None = None
    is_old_pmap: bool = False
    new: CompiledProgram | None = None  # one that has not returned before

    def is_pmap(self) -> bool:
        return self.is_old_pmap or str(getattr(self.source, "__module__", "")).endswith(".pmap")


class _Current(threading.local):
    attempt: _Attempt | None = None


class _Calls:
    def __init__(self, training: JaxSteps) -> None:
        self.training, self.current = training, _Current()
        self._functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._outlines: weakref.WeakKeyDictionary[Any, Outline] = weakref.WeakKeyDictionary()
        guarded = training.hooks.guarded
        self._begin, self._end = guarded(self._before), guarded(self._after)
        self.learn = guarded(self._learn)

    def function_of(self, source: Any) -> _Function:
        """Each `jit` of one function shares its executables with the others."""
        try:
            return self._functions.setdefault(source, _Function())
        except TypeError:
            return _Function()

    def caller_of(self, source: Any) -> Caller:
        function = self.function_of(source)
        return lambda inner, arguments: self.make(_Attempt(function, source, arguments), inner)

    def make(self, attempt: _Attempt, original: Callable[..., Any]) -> Any:
        training, current = self.training, self.current
        if training.is_busy() or not _is_outside_traces():
            is_watched = False
        elif is_watched := training.hooks.are_on:
            training.tick()
            if attempt.function.has_gradient or training.awaits_update:
                self._begin(attempt)
        outer, current.attempt = current.attempt, attempt if is_watched else None
        try:
            result = original(*attempt.arguments.args, **attempt.arguments.kwargs)
        except BaseException as error:
            if attempt.call:
                training.abandon(attempt.call, error)
            error.__traceback__ = theirs(error)
            raise
        finally:
            current.attempt = outer
        if attempt.call or attempt.new:
            self._end(attempt, result)
        return result

    def _before(self, attempt: _Attempt) -> None:
        try:
            form, operands = attempt.arguments.flattened()
            program = attempt.function.find(form, operands)
        except (TypeError, ValueError):  # JAX is about to tell the script what is wrong
            return
        if program:
            attempt.call = self.training.before(program, operands)

    def _learn(
        self, attempt: _Attempt, jaxpr: Any, donated: Sequence[bool]
    ) -> CompiledProgram | None:
        """The program of a call on the slow path, which is about to run."""
        if attempt.call and attempt.call.program.jaxpr is jaxpr:
            return attempt.call.program
        form, operands = attempt.arguments.flattened()
        if jaxpr not in self._outlines:
            self._outlines[jaxpr] = outline_of(jaxpr)
            for listener in checks.on_program if self._outlines[jaxpr].has_gradient else ():
                listener(jaxpr)
        outline = self._outlines[jaxpr]
        if outline.trains_inside:
            self.training.unseen("a compiled function that both makes its weights and trains them")
        if not (outline.has_gradient or outline.mixed):
            if attempt.call:  # as where a mode that is no argument has changed
                self.training.abandon(attempt.call)
                attempt.call = None
            return None
        if len(operands) != len(jaxpr.in_avals):
            outline = Outline(outline.has_gradient, outline.updates, losses=outline.losses)
            outline.writes_in_place, donated = True, ()  # those that it closes over
        program = attempt.new = CompiledProgram(
            id(attempt.function),
            outline,
            jaxpr,
            donated={at for at, is_donated in enumerate(donated) if is_donated},
            origin=source_info_util.current().traceback,
            lanes=len(operands[0]) if attempt.is_pmap() and np.ndim(operands[0]) else 1,
        )
        if outline.has_gradient or self.training.awaits_update:
            args, kwargs, _ = attempt.arguments
            program.names = names_of(operands, attempt.source, args, kwargs)
        attempt.function.add(_Variant(form, _shapes(operands), program))
        if attempt.call:
            self.training.correct(attempt.call, program, operands)
        else:
            attempt.call = self.training.before(program, operands)
        return program

    def _after(self, attempt: _Attempt, result: Any) -> None:
        if attempt.new and attempt.new.outline.has_gradient:
            attempt.new.choose_loss(result)
        if attempt.call:
            self.training.after(attempt.call, jax.tree_util.tree_leaves(result))


def install(training: JaxSteps) -> None:
    calls = _Calls(training)
    # The lines that JAX puts in its messages must not be ours.
    source_info_util.register_exclusion(__file__)
    executables.prepare()
    _watch_jit(calls)
    _watch_ahead_of_time(calls)
    _watch_old_pmap(calls)


def _watch_jit(calls: _Calls) -> None:
    pjit: Any = sys.modules["jax._src.pjit"]
    dispatch = pjit._pjit_call_impl_python

    @functools.wraps(dispatch)
    def slow_path(*operands: Any, **params: Any) -> Any:
        attempt, program = calls.current.attempt, None
        if attempt and stand_ins.is_the_outermost_dispatch():
            program = calls.learn(attempt, params.get("jaxpr"), params.get("donated_invars", ()))
        try:
            returned = dispatch(*operands, **params)
        except BaseException as error:
            error.__traceback__ = theirs(error)
            raise
        if program:
            note_executable(program, *returned[1:])
        return returned

    @calls.training.hooks.guarded
    def note_executable(
        program: CompiledProgram, executable: Any, _: Any, constants: Any = ()
    ) -> None:
        program.run = functools.partial(executable.unsafe_call, *constants)

    stand_ins.install(calls.training.hooks.guarded(calls.caller_of))
    pjit._pjit_call_impl_python = slow_path


def _watch_ahead_of_time(calls: _Calls) -> None:
    stage: Any = jax.stages.Compiled
    original = stage.__call__.__wrapped__  # without the scan's own look at each call

    @calls.training.hooks.guarded
    def introduce(compiled: Any, attempt: _Attempt) -> None:
        if (jaxpr := executables.jaxpr_of(compiled)) is None:
            calls.training.unseen("a compiled function that was loaded, and so has no jaxpr")
            return
        donated = [info.donated for info in jax.tree_util.tree_leaves(compiled.args_info)]
        if program := calls.learn(attempt, jaxpr, donated):
            constants = getattr(compiled._params, "const_args", ())
            program.run = functools.partial(compiled._executable.unsafe_call, *constants)

    known: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        attempt = _Attempt(calls.function_of(self), None, Arguments(args, kwargs))

        def run(*args: Any, **kwargs: Any) -> Any:
            if self not in known and calls.current.attempt is attempt:
                known.add(self)
                introduce(self, attempt)
            return original(self, *args, **kwargs)

        try:
            return calls.make(attempt, run)
        except BaseException as error:
            error.__traceback__ = theirs(error)
            raise

    stage.__call__ = call


def _watch_old_pmap(calls: _Calls) -> None:
    """Before JAX 0.8 it is no `jit`."""
    pxla: Any = sys.modules["jax._src.interpreters.pxla"]
    api: Any = sys.modules["jax._src.api"]
    if not hasattr(pxla, "xla_pmap_impl_lazy"):
        return
    build, prepare = api._cpp_pmap, pxla.xla_pmap_impl_lazy

    @functools.wraps(build)
    def _cpp_pmap(source: Any, *args: Any, **options: Any) -> Any:
        static = options.get("static_broadcasted_argnums", ())
        statics = [static] if isinstance(static, int) else static, ()
        rebuild = functools.partial(_cpp_pmap, **options), (source, *args)
        inner = build(source, *args, **options)
        return Jitted(inner, calls.caller_of(source), statics, rebuild)

    @calls.training.hooks.guarded
    def introduce(attempt: _Attempt, execute: Any, constants: Any, donated: Any) -> None:
        attempt.is_old_pmap = True
        if (jaxpr := executables.jaxpr_of(execute)) is None:
            calls.training.unseen("a pmap whose collectives errdiag cannot follow in this JAX")
        elif program := calls.learn(attempt, jaxpr, donated):
            program.run = functools.partial(execute, *constants)

    @functools.wraps(prepare)
    def slow_path(*operands: Any, **params: Any) -> Any:
        attempt, built = calls.current.attempt, prepare(*operands, **params)
        wrapped, constants = built if isinstance(built, tuple) else (built, ())
        execute = getattr(wrapped, "func", wrapped)  # the scan wraps it, to see every call
        if attempt:
            introduce(attempt, execute, constants, params["donated_invars"])
        return (execute, constants) if isinstance(built, tuple) else execute

    api._cpp_pmap, pxla.xla_pmap_impl_lazy = _cpp_pmap, slow_path


def _shapes(operands: Sequence[Any]) -> list[Any]:
    return [getattr(operand, "shape", ()) for operand in operands]
