"""Knows the jaxpr of a call by its arguments, so that it can be watched and still go through C++.

JAX's Python takes milliseconds over a model's arrays, while the device waits.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend import source_info_util

from errdiag._nan.for_jax.hooks import stand_ins
from errdiag._nan.for_jax.hooks.stand_ins import Arguments, Caller

Show = Callable[[Any, str, Sequence[Any]], None]  # with a jaxpr, its name and its operands

_MOST_FORMS = 64  # of one function


class _Form(NamedTuple):
    key: Any
    jaxpr: Any
    name: str


@dataclass(slots=True)
class _Call:
    forms: list[_Form]  # the watched ones of its function, the latest first
    arguments: Arguments
    shown: Any = None  # a jaxpr


class _UnderWay(threading.local):
    call: _Call | None = None


_under_way = _UnderWay()


def install(show: Show) -> None:
    """`show` is called before each call whose form has been learned."""
    # Each `jit` of one function shares its executables with the others.
    forms: weakref.WeakKeyDictionary[Any, list[_Form]] = weakref.WeakKeyDictionary()
    is_outside_traces = sys.modules["jax._src.core"].trace_state_clean

    def make(known: list[_Form], inner: Any, arguments: Arguments) -> Any:
        call = _Call(known, arguments) if is_outside_traces() else None
        if call and known:
            key, operands = _key_of(arguments)
            if form := next((form for form in known if form.key == key), None):
                call.shown = form.jaxpr
                show(form.jaxpr, form.name, operands)
            else:  # C++ may know it all the same, and would run it unseen
                inner = _through_python(inner)
        outer, _under_way.call = _under_way.call, call
        try:
            return inner(*arguments.args, **arguments.kwargs)
        finally:
            _under_way.call = outer

    def caller_of(source: Any) -> Caller | None:
        try:
            return functools.partial(make, forms.setdefault(source, []))
        except TypeError:
            return None

    source_info_util.register_exclusion(__file__)
    stand_ins.install(caller_of)


def has_shown(jaxpr: Any) -> bool:
    """Whether that is done for the call which is being dispatched."""
    return _under_way.call is not None and _under_way.call.shown is jaxpr


def learn(jaxpr: Any, name: str, operand_count: int) -> bool:
    """Of the call that is being dispatched. Returns whether those like it will be shown."""
    if (call := _under_way.call) is None or not stand_ins.is_the_outermost_dispatch():
        return False
    key, operands = _key_of(call.arguments)
    if key is None or len(operands) != operand_count:  # it closes over arrays
        return False
    others = (form for form in call.forms if form.key != key)
    call.forms[:] = [_Form(key, jaxpr, name), *others][:_MOST_FORMS]
    return True


def _key_of(arguments: Arguments) -> tuple[Any, list[Any]]:
    """All that decides on the jaxpr, or None if JAX is about to refuse them; and the operands."""
    try:
        form, operands = arguments.flattened()
        hash(tuple(form[1]))
    except (TypeError, ValueError):
        return None, []
    types = [getattr(operand, "aval", None) or _host_type(operand) for operand in operands]
    return (form, types, sys.modules["jax._src.config"].trace_context()), operands


def _host_type(operand: Any) -> Any:
    return type(operand), getattr(operand, "shape", ()), getattr(operand, "dtype", None)


def _through_python(jitted: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: jitted._cache_miss(*args, **kwargs)[0]
