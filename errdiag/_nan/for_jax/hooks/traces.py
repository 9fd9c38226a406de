"""Takes over the operations that Python code runs, with a trace of our own."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend import core

Handler = Callable[[Any, dict[str, Any], Sequence[Any]], list[Any]]

# Before 0.10 these were in jax.core.
_set_current_trace, _take_current_trace = (
    getattr(core, name, None) or getattr(sys.modules["jax._src.core"], name)
    for name in ("set_current_trace", "take_current_trace")
)
_set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.set_mesh
_NO_MESH = getattr(sys.modules["jax._src.mesh"], "empty_concrete_mesh", None)

_intercepting: dict[int, Any] = {}  # the trace, by thread


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Leave the replay's trace, and the user's mesh, to run operations of our own."""
    with jax.core.eval_context(), contextlib.ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty:
            before = _set_mesh(_NO_MESH)
            if isinstance(before, jax.sharding.Mesh | None):  # older releases return the mesh
                stack.callback(_set_mesh, before)
            else:
                stack.enter_context(before)
        yield


def result_shardings(
    primitive: Any, params: dict[str, Any], operands: Sequence[Any]
) -> Sequence[Any] | None:
    """Where an operation of the user's would have put its results, if any is on a mesh."""
    if primitive.name == "device_put":
        return [d if isinstance(d, jax.sharding.Sharding) else None for d in params["devices"]]
    places = [getattr(value, "sharding", None) for value in operands]
    meshes = [getattr(place, "mesh", None) for place in places]
    meshes += [params.get("mesh"), params.get("ctx_mesh"), params.get("concrete_mesh")]
    meshes.append(sys.modules["jax._src.mesh"].get_concrete_mesh())
    mesh = next((m for m in meshes if isinstance(m, jax.sharding.Mesh) and not m.empty), None)
    if mesh is None:
        return None
    types, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
    return [
        None if place is None or place.mesh.empty else jax.sharding.NamedSharding(mesh, place.spec)
        for result in (types if primitive.multiple_results else [types])
        for place in [getattr(result, "sharding", None)]
    ]


@contextlib.contextmanager
def intercepting(handle: Handler) -> Iterator[None]:
    """Give `handle` each operation that the code inside would run, with its concrete operands."""
    with _take_current_trace() as plain:
        pass

    class ReplayTrace(type(plain)):  # type: ignore[misc]
        def process_primitive(self, primitive: Any, operands: Any, params: Any) -> Any:
            with jax.core.eval_context():
                results = handle(primitive, params, operands)
            return results if primitive.multiple_results else results[0]

        def process_call(self, _: Any, function: Any, *rest: Any, **__: Any) -> Any:
            return self._call(function, rest[0])

        def process_custom_jvp_call(self, _: Any, function: Any, *rest: Any, **__: Any) -> Any:
            return self._call(function, rest[1])

        def process_custom_vjp_call(self, _: Any, function: Any, *rest: Any, **__: Any) -> Any:
            return self._call(function, rest[2])

        def process_shard_map(self, primitive: Any, body: Any, operands: Any, **params: Any) -> Any:
            trees = []

            def staged(*arguments: Any) -> list[Any]:
                with _take_current_trace() as staging, _set_current_trace(staging):
                    trees.append(staging.process_shard_map(primitive, body, arguments, **params))
                return list(trees[0])

            with _set_current_trace(self):
                results = jax.jit(staged)(*operands)
            return results if isinstance(trees[0], list | tuple) else trees[0].update(results)

        def _call(self, function: Any, operands: Any) -> Any:
            with _set_current_trace(self):
                return function.call_wrapped(*operands)

    with contextlib.ExitStack() as stack:
        trace = ReplayTrace()
        _pass_for_no_trace(trace, stack)
        stack.enter_context(_set_current_trace(trace))
        _intercepting[threading.get_ident()] = trace
        stack.callback(_intercepting.pop, threading.get_ident())
        yield


def is_intercepting() -> bool:
    return threading.get_ident() in _intercepting


def run_intercepted(jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    """Run a closed jaxpr under this thread's `intercepting`, in place of its executable."""
    with _set_current_trace(_intercepting[threading.get_ident()]):
        return list(jax.jit(core.jaxpr_as_fun(jaxpr))(*operands))


def _pass_for_no_trace(trace: Any, stack: contextlib.ExitStack) -> None:
    """NNX objects refuse to change under a trace that is not theirs, and set_mesh refuses any."""

    def excused(original: Callable[[], Any]) -> Callable[[], Any]:
        def ask() -> Any:
            with _take_current_trace() as current:
                pass
            with jax.core.eval_context() if current is trace else contextlib.nullcontext():
                return original()

        return ask

    def replace(owner: Any, name: str, value: Any) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    if hasattr(nnx := sys.modules.get("flax.nnx.tracers"), "current_jax_trace"):
        replace(nnx, "current_jax_trace", excused(vars(nnx)["current_jax_trace"]))
    # Only the module of set_mesh is misled: others would take a path that bypasses the trace.
    meshes = sys.modules["jax._src.sharding_impls"]
    misled = {"trace_state_clean": excused(meshes.core.trace_state_clean)}
    replace(meshes, "core", SimpleNamespace(**vars(meshes.core) | misled))
