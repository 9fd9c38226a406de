"""Everything that rests on parts of JAX which may change: traces, dispatch, the form of jaxprs.

Callers treat any exception from here as "this JAX cannot be looked into", and say so.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from errdiag._failure import Location
from errdiag._scan.steps.arrays import type_text
from errdiag._scan.steps.sites import Site

Equation = Any
Handler = Callable[[Any, dict[str, Any], Sequence[Any]], list[Any]]

# Before 0.10 these were in jax.core.
_set_current_trace, _take_current_trace, _jaxprs_in_params = (
    getattr(core, name, None) or getattr(sys.modules["jax._src.core"], name)
    for name in ("set_current_trace", "take_current_trace", "jaxprs_in_params")
)

_SET_MESH = getattr(jax, "set_mesh", None)

_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vjp_call_jaxpr": "fun_jaxpr",
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
}
#: They change where a value lives, or only its type.
PLACEMENTS = frozenset(
    {"device_put", "layout_constraint", "mesh_cast", "pvary", "reshard", "sharding_constraint"}
    | {"preduced", "reduced_vary_cast_p", "vary_unreduced_cast_p"}
)
PRINTS = frozenset({"debug_callback", "debug_print"})
_SHARDING_PARAMETERS = ("sharding", "out_sharding")
# Older releases keep in a cached jaxpr the whole stack of the call that first traced it.
_KEEPS_CALLERS = jax.__version_info__ < (0, 10)
_TRACING_FUNCTIONS = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")
_LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_DEFINITION = re.compile(r"(.*) at (.+):(\d+)")


class Program(NamedTuple):
    jaxpr: Any
    constants: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> Program:
        is_closed = isinstance(jaxpr, core.ClosedJaxpr)
        return cls(jaxpr.jaxpr, jaxpr.consts) if is_closed else cls(jaxpr, ())


@dataclass(frozen=True)
class Call:
    body: Program


@dataclass(frozen=True)
class Scan:
    body: Program
    fixed: int  # the operands are so many constants, so many carried values, then the scanned ones
    carried: int
    length: int
    reverse: bool


@dataclass(frozen=True)
class While:
    test: Program
    body: Program
    test_fixed: int
    body_fixed: int


@dataclass(frozen=True)
class Cond:
    branches: Sequence[Program]


@dataclass(frozen=True)
class ShardMap:
    body: Program
    mesh: Any
    sizes: dict[Any, int]  # of the mesh axes that the body sees one slice of
    in_specs: Sequence[Any]
    out_specs: Sequence[Any]


Structure = Call | Scan | While | Cond | ShardMap


def structure_of(primitive: Any, params: dict[str, Any]) -> Structure | None:
    """What an operation that holds other operations does with them."""
    name = primitive.name
    if name in _CALLS:
        return Call(Program.of(params[_CALLS[name]]))
    if name == "scan":
        counts = (params[key] for key in ("num_consts", "num_carry", "length", "reverse"))
        return Scan(Program.of(params["jaxpr"]), *counts)
    if name == "while":
        test, body = Program.of(params["cond_jaxpr"]), Program.of(params["body_jaxpr"])
        return While(test, body, params["cond_nconsts"], params["body_nconsts"])
    if name == "cond":
        return Cond([Program.of(branch) for branch in params["branches"]])
    if name == "shard_map":
        mesh = params["mesh"]
        manual = params.get("newly_manual_axes") or params.get("manual_axes") or mesh.axis_names
        sizes = {axis: mesh.shape[axis] for axis in mesh.axis_names if axis in manual}
        specs = params["in_specs"], params["out_specs"]
        return ShardMap(Program.of(params["jaxpr"]), mesh, sizes, *specs)
    return None


def all_equations(jaxpr: Any) -> Iterator[Equation]:
    for equation in jaxpr.eqns:
        yield equation
        if structure_of(equation.primitive, equation.params):
            for inner in _jaxprs_in_params(equation.params):
                yield from all_equations(inner)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


@dataclass(frozen=True)
class Scope:
    """An operation and those that enclose it. Its own traceback stops at the nearest of them."""

    source: Any
    outer: Scope | None
    backward: bool
    differentiated: bool

    @classmethod
    def here(cls) -> Scope:
        return cls._of(source_info_util.current(), None)

    @classmethod
    def nowhere(cls) -> Scope:
        return cls._of(source_info_util.new_source_info(), None)

    def enter(self, equation: Equation) -> Scope:
        return self._of(equation.source_info, self)

    @classmethod
    def _of(cls, source: Any, outer: Scope | None) -> Scope:
        names = [e.name for e in source.name_stack.stack if type(e).__name__ == "Transform"]
        backward = "transpose" in names or bool(outer and outer.backward)
        return cls(source, outer, backward, "jvp" in names or bool(outer and outer.differentiated))

    def identity(self) -> tuple[int, ...]:
        """The same for each visit to one place in a jaxpr."""
        return (id(self.source), *self.outer.identity()) if self.outer else ()

    def own_frames(self) -> Iterator[Location]:
        for frame in self.source.traceback.frames if self.source.traceback else ():
            if _KEEPS_CALLERS and self.outer and frame.function_name in _TRACING_FUNCTIONS:
                return
            yield Location(frame.file_name, frame.line_num, frame.function_name.rpartition(".")[2])

    def frames(self) -> Iterator[Location]:
        yield from self.own_frames()
        if self.outer:
            yield from self.outer.frames()

    def site(self) -> Site:
        return Site.of(self.frames(), differentiated=self.differentiated)


def bind_unsharded(primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    """Run one operation on whole arrays, whatever mesh it was written for."""
    params = {name: None if name in _SHARDING_PARAMETERS else v for name, v in params.items()}
    results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def bind_as_written(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.params)
    return list(results) if equation.primitive.multiple_results else [results]


def compile_pruned(
    function: Callable[..., Any], operands: Sequence[Any]
) -> tuple[Callable[[Sequence[Any]], Any], int]:
    """`function`, compiled to be passed only the operands that it uses; and how many those are."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    compiled = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts)))
    positions = [at for at, operand in enumerate(operands) if operand is not None]
    needed = list(itertools.compress(positions, used))
    tree = jax.tree.structure(shapes)
    return lambda given: tree.unflatten(compiled(*(given[at] for at in needed))), len(needed)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Leave the replay's trace, and the user's mesh, to run operations of our own."""
    with jax.core.eval_context(), contextlib.ExitStack() as stack:
        if _SET_MESH and not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(_SET_MESH(None))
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
    with jax.core.eval_context():
        meshes.append(jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None)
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
                trees.append(primitive.bind(*arguments, subfuns=(body,), **params))
                return list(trees[0])

            with _set_current_trace(self):
                results = jax.jit(staged)(*operands)
            return trees[0].update(results)

        def _call(self, function: Any, operands: Any) -> Any:
            with _set_current_trace(self):
                return function.call_wrapped(*operands)

    with contextlib.ExitStack() as stack:
        trace = ReplayTrace()
        _pass_for_no_trace(trace, stack)
        stack.enter_context(_set_current_trace(trace))
        yield


def _pass_for_no_trace(trace: Any, stack: contextlib.ExitStack) -> None:
    """NNX objects refuse to change under a trace that is not theirs, and set_mesh refuses any."""

    def excuse(owner: Any, name: str) -> None:
        original = getattr(owner, name, None)

        def excused(*arguments: Any) -> Any:
            with _take_current_trace() as current:
                pass
            with jax.core.eval_context() if current is trace else contextlib.nullcontext():
                return original(*arguments)  # type: ignore[misc]

        if original is not None:
            setattr(owner, name, excused)
            stack.callback(setattr, owner, name, original)

    excuse(sys.modules.get("flax.nnx.tracers"), "current_jax_trace")
    excuse(jax, "set_mesh")
    excuse(jax.sharding, "set_mesh")


@dataclass(frozen=True)
class CompiledCall:
    """A call of a compiled function, from the user's Python."""

    jaxpr: Any  # closed
    name: str
    operands: Sequence[Any]

    def definition(self) -> Location | None:
        found = _DEFINITION.fullmatch(self.jaxpr.jaxpr.debug_info.func_src_info or "")
        return Location(found[2], int(found[3]), found[1]) if found else None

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
    before: Callable[[CompiledCall], bool]  # true to see later calls of this code too
    compiled: Callable[[CompiledCall], None]  # after a call that had to be compiled


def observe_compiled_calls(observer: CallObserver) -> None:
    """JAX dispatches the first call of each executable in Python, and later ones in C++ if this
    function hands it the executable. A trace of our own would see them all, but would change how
    steps run and what their errors say."""
    pjit = sys.modules["jax._src.pjit"]
    original = inspect.unwrap(pjit._pjit_call_impl_python)
    lowered = _threads_that_lowered()

    @functools.wraps(original)
    def dispatch(*operands: Any, **params: Any) -> Any:
        call = CompiledCall(params["jaxpr"], params["name"], operands)
        stays_in_python = observer.before(call)
        lowered.discard(threading.get_ident())
        results, executable, *rest = original(*operands, **params)
        if threading.get_ident() in lowered:
            observer.compiled(call)
        return results, None if stays_in_python else executable, *rest

    if not {"jaxpr", "name"} <= inspect.signature(original).parameters.keys():
        raise TypeError("its dispatch has changed")
    type(pjit._cpp_pjit_cache_fun_only).clear_all()  # what ran while the user's file loaded
    pjit._pjit_call_impl_python = dispatch  # type: ignore[attr-defined]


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
    if not {"jit_info", "args", "kwargs"} <= wrapper.keys():
        return {}
    info = wrapper["jit_info"]
    names = list(info.fun_signature.parameters) if info.fun_signature else []
    static = {name: v for name, v in wrapper["kwargs"].items() if name in info.static_argnames}
    for position, value in enumerate(wrapper["args"]):
        if position in info.static_argnums:
            static[names[position] if position < len(names) else f"argument {position}"] = value
    return {name: f"the static value {value!r:.60}" for name, value in static.items()}
