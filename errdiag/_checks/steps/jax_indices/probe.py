"""A small compiled function that tells whether a compiled step will index out of range.

It is the step's own jaxpr less everything that follows a large matrix product, and less
whatever else no index depends on.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from errdiag._nan.for_jax import indexing
from errdiag._nan.for_jax.hooks import jaxprs, primitives
from errdiag._nan.for_jax.hooks.jaxprs import Program, Scope
from errdiag._nan.for_jax.values import Primitive

_OF_INTEREST = primitives.INDEXING | primitives.OPAQUE | {primitives.EQUAL}
_LARGEST_OPERAND = 1 << 14  # of a product that is worth computing twice

Known = list[Any]  # traced values, with None for each that the probe does not compute
# For each place that indexes: the lowest bad index below 0, and the highest past the end, or 0.
Extremes = dict[int, Any]


class _Results(NamedTuple):
    values: Known
    extremes: Extremes


class _CarryLost(Exception):
    """A loop's body does not compute a carried value that it was given."""


class Probe:
    def __init__(self, closed_jaxpr: Any, operands: Sequence[Any]) -> None:
        self.places: list[Scope] = []
        self.unchecked: list[Scope] = []  # the model itself computes their indices
        self.opaque: list[Scope] = []  # calls of programs whose operations cannot be seen
        self._numbers: dict[tuple[int, ...], int] = {}
        self._chosen: dict[int, Any] = {}  # by id, the traced values that follow from a choice
        arrays = [
            operand if jaxprs.is_array_type(aval) else None
            for aval, operand in zip(closed_jaxpr.in_avals, operands, strict=True)
        ]

        def bad_indices(*known: Any) -> Extremes:
            program = Program.of(closed_jaxpr)
            return self._run(program, list(known), Scope.nowhere(), _needless(program)).extremes

        self._compiled, self.operands_used = jaxprs.compile_pruned(bad_indices, arrays)
        self._chosen.clear()

    @staticmethod
    def is_needed(closed_jaxpr: Any) -> bool:
        return any(
            equation.primitive.name in primitives.OPAQUE
            or _is_silent(equation, scope := Scope.nowhere().enter(equation))
            or _encodes_labels(equation, scope)
            for equation in jaxprs.all_equations(closed_jaxpr.jaxpr)
            if equation.primitive.name in _OF_INTEREST
        )

    def __call__(self, operands: Sequence[Any] | Mapping[int, Any]) -> Extremes:
        """By the number of the place. The values are not waited for."""
        extremes: Extremes = self._compiled(operands)
        return extremes

    def _run(
        self, program: Program, operands: Known, scope: Scope, needless: Container[int] = ()
    ) -> _Results:
        jaxpr = program.jaxpr
        variables = (*jaxpr.constvars, *jaxpr.invars)
        values = dict(zip(variables, (*program.constants, *operands), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if jaxprs.is_literal(atom) else values.get(atom)

        extremes: Extremes = {}
        for equation in (each for each in jaxpr.eqns if id(each) not in needless):
            results = self._apply(equation, list(map(read, equation.invars)), scope)
            values.update(zip(equation.outvars, results.values, strict=False))
            is_choice = equation.primitive.name in primitives.CHOICES
            if is_choice or any(id(read(atom)) in self._chosen for atom in equation.invars):
                self._chosen |= {id(value): value for value in results.values if value is not None}
            extremes = _merged(extremes, results.extremes)
        return _Results(list(map(read, jaxpr.outvars)), extremes)

    def _apply(self, equation: Any, operands: Known, outer: Scope) -> _Results:
        name = equation.primitive.name
        structure = jaxprs.structure_of(equation.primitive, equation.params)
        inner = jaxprs.programs_in(equation.params)
        scope = outer.enter(equation) if inner or name in _OF_INTEREST else outer
        match structure:
            case _ if scope.backward:
                return _Results([], {})
            case jaxprs.Call(body):
                return self._run(body, operands, scope)
            case jaxprs.Cond(branches):
                return self._cond(branches, operands, scope)
            case jaxprs.Scan() as scan:
                return _until_settled(functools.partial(self._scan, scan, operands, scope))
            case jaxprs.While() as loop:
                return _until_settled(functools.partial(self._while, loop, operands, scope))
            case jaxprs.ShardMap() as mapped:
                return self._shard_map(mapped, operands, scope)
        extremes = self._check(equation, operands, scope) if _is_silent(equation, scope) else {}
        if _encodes_labels(equation, scope):
            extremes = self._check_labels(*operands, scope=scope)
        self._skipped(inner, scope)  # of an operation whose structure is not known
        if name in primitives.OPAQUE:
            self.opaque.append(scope)
        if (results := primitives.run_unchecked(name, equation.params, operands)) is not None:
            return _Results(results, {})
        if any(operand is None for operand in operands) or _is_left_out(equation):
            return _Results([], extremes)
        return _Results(jaxprs.bind_as_written(equation, operands), extremes)

    def _check(self, equation: Any, operands: Known, scope: Scope) -> Extremes:
        step = Primitive(equation.primitive, equation.params, scope)
        indices = indexing.lookup_of(step).index_operands(operands)
        if any(index is None for index in indices):
            self.unchecked.append(scope)
            return {}
        shapes = [atom.aval.shape for atom in equation.invars]
        pair = jnp.zeros(2, jnp.int32)
        for starts in indexing.starts_of(step, shapes, list(map(jnp.asarray, indices))):
            bad = jnp.where(starts.outside(), starts.values, 0).astype(jnp.int32)
            pair = jnp.maximum(pair, jnp.stack([-bad.min(initial=0), bad.max(initial=0)]))
        return {self._number_of(scope): pair}

    def _check_labels(self, labels: Any, classes: Any, *, scope: Scope) -> Extremes:
        """A router drops what does not fit by this very means, so only data is checked."""
        if labels is None or classes is None or id(labels) in self._chosen or not classes.size:
            return {}
        labels = jnp.asarray(labels)
        bad = jnp.where(indexing.past_the_classes(labels, classes), labels, 0).astype(jnp.int32)
        return {self._number_of(scope): jnp.stack([jnp.int32(0), bad.max(initial=0)])}

    def _number_of(self, scope: Scope) -> int:
        number = self._numbers.setdefault(scope.identity(), len(self.places))
        if number == len(self.places):
            self.places.append(scope)
        return number

    def _cond(self, branches: Sequence[Program], operands: Known, scope: Scope) -> _Results:
        which = operands[0]
        if which is None:
            return self._skipped(branches, scope)
        outcomes = [self._run(branch, operands[1:], scope) for branch in branches]
        extremes: Extremes = {}
        for number, outcome in enumerate(outcomes):
            taken = {k: jnp.where(which == number, v, 0) for k, v in outcome.extremes.items()}
            extremes = _merged(extremes, taken)
        values = [
            None if any(case is None for case in cases) else jax.lax.select_n(which, *cases)
            for cases in zip(*(outcome.values for outcome in outcomes), strict=True)
        ]
        return _Results(values, extremes)

    def _scan(self, scan: jaxprs.Scan, operands: Known, scope: Scope, lost: set[int]) -> _Results:
        end = scan.fixed + scan.carried

        def body(carried: Known, slices: Known) -> tuple[Known, _Results]:
            values, extremes = self._run(
                scan.body, operands[: scan.fixed] + carried + slices, scope
            )
            return _carry(carried, values, lost), _Results(values[scan.carried :], extremes)

        first = _without(operands[scan.fixed : end], lost)
        last, rows = jax.lax.scan(body, first, operands[end:], scan.length, scan.reverse)
        extremes = {number: pairs.max(0, initial=0) for number, pairs in rows.extremes.items()}
        return _Results(last + rows.values, extremes)

    def _while(self, loop: jaxprs.While, operands: Known, scope: Scope, lost: set[int]) -> _Results:
        end = loop.test_fixed + loop.body_fixed
        for_test, for_body = operands[: loop.test_fixed], operands[loop.test_fixed : end]
        first = _without(operands[end:], lost)

        def test(state: _Results) -> Any:
            return self._run(loop.test, for_test + state.values, scope).values[0]

        def tested(state: _Results) -> _Results:
            """With the bad indices of the test itself."""
            more = self._run(loop.test, for_test + state.values, scope).extremes
            return _Results(state.values, _merged(state.extremes, more))

        def body(state: _Results) -> _Results:
            values, extremes = self._run(loop.body, for_body + state.values, scope)
            return _Results(
                _carry(state.values, values, lost), _merged(tested(state).extremes, extremes)
            )

        going = test(_Results(first, {}))
        if going is None or jnp.ndim(going):
            return self._skipped([loop.test, loop.body], scope)
        zeros = jax.tree.map(jnp.zeros_like, body(_Results(first, {})).extremes)
        return tested(jax.lax.while_loop(test, body, _Results(first, zeros)))

    def _shard_map(self, mapped: jaxprs.ShardMap, operands: Known, scope: Scope) -> _Results:
        def body(*own: Any) -> Extremes:
            extremes = self._run(mapped.body, list(own), scope).extremes
            return {number: pair[None] for number, pair in extremes.items()}

        pairs = jax.shard_map(
            body,
            mesh=mapped.mesh,
            in_specs=tuple(mapped.in_specs),
            out_specs=jax.sharding.PartitionSpec(tuple(mapped.sizes)),
            axis_names=set(mapped.sizes),
            check_vma=False,
        )(*operands)
        return _Results([], {number: each.max(0) for number, each in pairs.items()})

    def _skipped(self, programs: Sequence[Program], scope: Scope) -> _Results:
        for program in programs:
            for equation in jaxprs.all_equations(program.jaxpr):
                if _is_silent(equation, inner := scope.enter(equation)):
                    self.unchecked.append(inner)
                elif equation.primitive.name in primitives.OPAQUE:
                    self.opaque.append(inner)
        return _Results([], {})


def _needless(program: Program) -> set[int]:
    """The ids of the equations that lead to no index. Tracing them would take most of the time."""
    needless: set[int] = set()
    needed: set[Any] = set()
    for equation in reversed(program.jaxpr.eqns):
        inner = (jaxprs.all_equations(each.jaxpr) for each in jaxprs.programs_in(equation.params))
        names = {each.primitive.name for each in itertools.chain([equation], *inner)}
        if names & _OF_INTEREST or not needed.isdisjoint(equation.outvars):
            needed.update(atom for atom in equation.invars if not jaxprs.is_literal(atom))
        else:
            needless.add(id(equation))
    return needless


def _is_silent(equation: Any, scope: Scope) -> bool:
    step = Primitive(equation.primitive, equation.params, scope)
    is_indexing = step.name in primitives.INDEXING
    return is_indexing and indexing.is_silent(step, equation.invars[0].aval.dtype)


def _encodes_labels(equation: Any, scope: Scope) -> bool:
    return indexing.encodes_labels(Primitive(equation.primitive, equation.params, scope))


def _is_left_out(equation: Any) -> bool:
    if equation.primitive.name in primitives.PRODUCTS:
        return any(math.prod(atom.aval.shape) > _LARGEST_OPERAND for atom in equation.invars)
    return equation.primitive.name in primitives.OPAQUE or primitives.has_effects(equation)


def _merged(extremes: Extremes, more: Extremes) -> Extremes:
    both = {
        number: jnp.maximum(extremes[number], more[number]) for number in extremes.keys() & more
    }
    return extremes | more | both if more else extremes


def _without(carried: Known, lost: set[int]) -> Known:
    return [None if position in lost else value for position, value in enumerate(carried)]


def _carry(before: Known, after: Known, lost: set[int]) -> Known:
    newly_lost = {at for at, old in enumerate(before) if old is not None and after[at] is None}
    if newly_lost:
        lost |= newly_lost
        raise _CarryLost
    return [None if old is None else new for old, new in zip(before, after, strict=False)]


def _until_settled(attempt: Callable[[set[int]], _Results]) -> _Results:
    lost: set[int] = set()
    while True:
        try:
            return attempt(lost)
        except _CarryLost:
            continue
