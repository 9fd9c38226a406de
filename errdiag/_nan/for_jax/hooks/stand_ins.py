"""Puts a stand-in around each jitted function, which sees its calls before JAX's fast path."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

Statics = tuple[Collection[int], Collection[str]]


class Arguments(NamedTuple):
    """Those of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    statics: Statics = ((), ())

    def flattened(self) -> tuple[Any, list[Any]]:
        """Their form, which is their tree and those that are static; and the operands."""
        args, kwargs, static = self.args, self.kwargs, []
        numbers, names = self.statics
        if numbers or names:
            numbers = {n % len(args) for n in numbers if -len(args) <= n < len(args)}
            static = [value for at, value in enumerate(args) if at in numbers]
            static += [(name, value) for name, value in kwargs.items() if name in names]
            args = tuple(value for at, value in enumerate(args) if at not in numbers)
            kwargs = {name: value for name, value in kwargs.items() if name not in names}
        operands, tree = jax.tree_util.tree_flatten((args, kwargs))
        return (tree, static), operands


Caller = Callable[[Any, Arguments], Any]  # makes a call of the jitted function


class Jitted:
    """Passes for the jitted function that it holds, and shares its attributes."""

    __slots__ = ("__caller", "__dict__", "__inner", "__rebuild", "__statics", "__weakref__")

    def __init__(self, inner: Any, caller: Caller, statics: Statics, rebuild: Any) -> None:
        self.__inner, self.__caller = inner, caller
        self.__statics, self.__rebuild = statics, rebuild
        self.__dict__ = inner.__dict__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__caller(self.__inner, Arguments(args, kwargs, self.__statics))
        except BaseException as error:
            error.__traceback__ = theirs(error)
            raise

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__inner, name)

    def __repr__(self) -> str:
        return repr(self.__inner)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__rebuild

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__inner)


def install(caller_of: Callable[[Any], Caller | None]) -> None:
    """From now on. `caller_of` gets the function that is jitted, and must not raise."""
    pjit: Any = sys.modules["jax._src.pjit"]
    build = pjit._cpp_pjit

    @functools.wraps(build)
    def _cpp_pjit(source: Any, info: Any) -> Any:
        inner = build(source, info)
        if _is_a_part_of_jax(source) or (caller := caller_of(source)) is None:
            return inner
        statics = info.static_argnums, info.static_argnames
        return Jitted(inner, caller, statics, (_cpp_pjit, (source, info)))

    # The lines that JAX puts in its messages must not be ours.
    source_info_util.register_exclusion(__file__)
    pjit._cpp_pjit = _cpp_pjit


def is_the_outermost_dispatch() -> bool:
    """Of the call under way, and not of an operation which runs while its function is traced."""
    frame: Any = sys._getframe(1)
    misses = 0
    while frame and frame.f_code is not Jitted.__call__.__code__:
        misses += frame.f_code.co_name == "cache_miss"
        frame = frame.f_back
    return misses == 1


def theirs(error: BaseException) -> Any:
    """The traceback that the job would print without us."""
    traceback = error.__traceback__
    while traceback and str(traceback.tb_frame.f_globals.get("__name__")).startswith("errdiag."):
        traceback = traceback.tb_next
    return traceback


def _is_a_part_of_jax(source: Any) -> bool:
    """Such as an operation of `jax.numpy`. What `pmap` and `shard_map` wrap is the user's."""
    module = str(getattr(source, "__module__", ""))
    if module == "jax._src.dispatch" and getattr(source, "__name__", "") in ("scan", "while"):
        return False  # the user's loop, outside any jit
    return module.startswith(("jax.", "errdiag.")) and not module.endswith(("pmap", "shard_map"))
