"""Sees each compilation, and each call of a jitted function."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from errdiag._core.failure import Location
from errdiag._nan.for_jax.hooks import known_calls
from errdiag._values.descriptions import type_text

_EVENTS = "/jax/core/compile/"
_TRACING_EVENT = f"{_EVENTS}jaxpr_trace_duration"
_LOWERING_EVENT = f"{_EVENTS}jaxpr_to_mlir_module_duration"
_DEFINITION = re.compile(r"(.*) at (.+):(\d+)")
_EAGER_LOOPS = ("scan", "while", "cond")
_SEEN = " (seen by errdiag)"


@dataclass(frozen=True)
class CompiledCall:
    """A call of a compiled function, from the user's Python."""

    jaxpr: Any  # closed
    name: str
    operands: Sequence[Any]

    def definition(self) -> Location | None:
        return definition_in(self.jaxpr.jaxpr.debug_info)

    def is_a_loop(self) -> bool:
        """Whether it is control flow that was called outside `jit`, and so compiled by itself."""
        return self.name in _EAGER_LOOPS

    def signature(self) -> dict[str, str]:
        """What the compiled code was made for, by argument. Only valid during the call."""
        names = self.jaxpr.jaxpr.debug_info.arg_names or ()
        types = self.jaxpr.in_avals
        return _static_arguments() | {
            name or f"argument {position}": _type_text(aval, operand)
            for position, (name, aval, operand) in enumerate(
                zip((*names, *[""] * len(types)), types, self.operands, strict=False)
            )
        }


class CallObserver(NamedTuple):
    """None of these may raise: they run inside the user's step."""

    before: Callable[[CompiledCall], bool]  # true to see later calls of this code too
    compiled: Callable[[CompiledCall], None]  # after a call that had to be compiled
    unseen: Callable[[str], None]  # a call of what cannot be looked into, and what that is


current_observer = CallObserver(lambda _: False, lambda _: None, lambda _: None)


def observe_compiled_calls(observer: CallObserver) -> None:
    """JAX dispatches the first call of each executable in Python, and later ones in C++ if this
    function hands it the executable. It does so for a watched one only if `known_calls` will see
    those. A trace of our own would see them all, but would change how steps run and what their
    errors say."""
    global current_observer
    pjit = sys.modules["jax._src.pjit"]
    original = inspect.unwrap(pjit._pjit_call_impl_python)
    through_cpp, lowered = pjit._pjit_call_impl, _threads_that_lowered()
    # By jaxpr: what `original` returned beside the results, without the executable.
    withheld: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def run_watched(call: CompiledCall, params: dict[str, Any]) -> Any:
        """Python takes milliseconds over a model's arrays, so C++ gets them under another name."""
        is_debugged = jax.config.jax_debug_nans or jax.config.jax_debug_infs
        if call.jaxpr in withheld and not is_debugged:
            results = through_cpp(*call.operands, **params | {"name": call.name + _SEEN})
            return results, *withheld[call.jaxpr]
        results, *rest = original(*call.operands, **params)
        withheld[call.jaxpr] = [None if hasattr(part, "unsafe_call") else part for part in rest]
        return results, *withheld[call.jaxpr]

    @functools.wraps(original)
    def dispatch(*operands: Any, **params: Any) -> Any:
        call = CompiledCall(params.get("jaxpr"), params.get("name", ""), operands)
        if call.name.endswith(_SEEN):
            return original(*operands, **params | {"name": call.name.removesuffix(_SEEN)})
        is_withheld = not known_calls.has_shown(call.jaxpr) and observer.before(call)
        is_withheld = is_withheld and not known_calls.learn(call.jaxpr, call.name, len(operands))
        lowered.discard(threading.get_ident())
        returned = run_watched(call, params) if is_withheld else original(*operands, **params)
        if threading.get_ident() in lowered:
            observer.compiled(call)
        return returned

    type(pjit._cpp_pjit_cache_fun_only).clear_all()  # what ran while the user's file loaded
    pjit._pjit_call_impl_python = dispatch  # type: ignore[attr-defined]
    current_observer = observer


def keep_the_fast_path() -> None:
    """For the watched functions that are jitted from now on."""

    def show(jaxpr: Any, name: str, operands: Sequence[Any]) -> None:
        current_observer.before(CompiledCall(jaxpr, name, operands))

    known_calls.install(show)


def listen_to_compilation(started: Callable[[bool], None], ended: Callable[[], None]) -> None:
    """`started` is told whether it is tracing that starts, which runs the user's Python."""

    def on_start(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_EVENTS):
            started(event == _TRACING_EVENT)

    def on_end(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_EVENTS):
            ended()

    jax.monitoring.register_event_duration_secs_listener(on_end)
    jax.monitoring.register_scalar_listener(on_start)


def definition_in(debug_info: Any) -> Location | None:
    found = _DEFINITION.fullmatch(debug_info.func_src_info or "")
    return Location(found[2], int(found[3]), found[1]) if found else None


def has_run() -> bool:
    """Whether JAX has computed anything. The first time, it claims the devices."""
    return bool(sys.modules["jax._src.xla_bridge"].backends_are_initialized())


@functools.cache
def _threads_that_lowered() -> set[int]:
    threads: set[int] = set()

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event == _LOWERING_EVENT:
            threads.add(threading.get_ident())

    jax.monitoring.register_event_duration_secs_listener(listen)
    return threads


def _type_text(aval: Any, operand: Any) -> str:
    spec = getattr(getattr(operand, "sharding", None), "spec", None)
    weak = "weakly typed " if getattr(aval, "weak_type", False) else ""
    return f"{weak}{type_text(aval)}" + (f" sharded as {spec}" if spec else "")


def _static_arguments() -> dict[str, str]:
    """They are gone from the jaxpr, but still in the frame of the jitted function's wrapper."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    wrapper = next((f.f_locals for f in frames if f.f_code.co_name == "cache_miss"), {})
    if not {"jit_info", "args", "kwargs"} <= set(wrapper):
        return {}
    info = wrapper["jit_info"]
    names = list(info.fun_signature.parameters) if info.fun_signature else []
    static = {name: v for name, v in wrapper["kwargs"].items() if name in info.static_argnames}
    for position, value in enumerate(wrapper["args"]):
        if position in info.static_argnums:
            static[names[position] if position < len(names) else f"argument {position}"] = value
    return {name: f"the static value {value!r:.60}" for name, value in static.items()}
