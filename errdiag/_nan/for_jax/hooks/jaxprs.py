"""The form of a traced program, and where in the source its operations come from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from errdiag._core.failure import Location
from errdiag._nan.for_jax.hooks.primitives import CALLS
from errdiag._nan.sites import Site

Equation = Any

_SHARDING_PARAMETERS = ("sharding", "out_sharding")
# Older releases keep in a cached jaxpr the whole stack of the call that first traced it.
_KEEPS_CALLERS = jax.__version_info__ < (0, 10)
_TRACING_FUNCTIONS = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")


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
    if name in CALLS:
        [body] = programs_in(params)
        return Call(body)
    if name == "scan":
        if "ft_in" in params:  # newer releases describe the operands as a tree of three groups
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        body = Program.of(params["jaxpr"])
        return Scan(body, fixed, carried, params["length"], params["reverse"])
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


def programs_in(params: dict[str, Any]) -> list[Program]:
    """The jaxprs among an operation's parameters, whether or not its structure is known."""
    values = (
        v for value in params.values() for v in (value if isinstance(value, tuple) else [value])
    )
    return [Program.of(v) for v in values if isinstance(v, core.Jaxpr | core.ClosedJaxpr)]


def all_equations(jaxpr: Any) -> Iterator[Equation]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in programs_in(equation.params):
            yield from all_equations(inner.jaxpr)


def is_array_type(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


@dataclass(frozen=True)
class Scope:
    """An operation and those that enclose it. Its own traceback stops at the nearest of them."""

    source: Any
    outer: Scope | None
    backward: bool
    differentiated: bool
    iteration: int | None = None  # of the outermost loop, unless a gradient is taken through it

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
        differentiated = "jvp" in names or bool(outer and outer.differentiated)
        return cls(source, outer, backward, differentiated, outer.iteration if outer else None)

    def in_iteration(self, number: int) -> Scope:
        is_inner = self.iteration is not None or self.differentiated or self.backward
        return self if is_inner else replace(self, iteration=number)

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
) -> tuple[Callable[[Any], Any], list[int]]:
    """`function`, compiled to be passed only the operands that it uses; and their positions."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    compiled = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts)))
    positions = [at for at, operand in enumerate(operands) if operand is not None]
    needed = list(itertools.compress(positions, used))
    tree = jax.tree.structure(shapes)
    return lambda given: tree.unflatten(compiled(*(given[at] for at in needed))), needed


def weakly_typed(array: Any) -> Any:
    """`array` with the type that a Python number has."""
    convert = jax.lax.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
