"""A function as JAX runs it, on flat arrays, and the names that the user has for those."""

from __future__ import annotations

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import jax

from errdiag._checks.run.inside.for_jax.local import Loss
from errdiag._checks.run.inside.for_jax.outline import Outline
from errdiag._checks.run.inside.frames import variables_of
from errdiag._diagnose.stacks import is_our_file

Run = Callable[..., Sequence[Any]]

_WRAPPERS = ("jax", "flax", "equinox")  # the packages whose frames lie between a call and its jit
_MOST_LOSSES = 1 << 16


@dataclass(eq=False)
class CompiledProgram:
    owner: int  # the same for all that one function was compiled to
    outline: Outline
    jaxpr: Any = None  # closed; None if `run` is the user's Python
    run: Run | None = None
    donated: Collection[int] = ()
    loss: int | None = None  # among the outputs
    total: int | None = None  # the input that it is added to, as a metric of NNX is
    names: list[str] = field(default_factory=list)  # of the inputs
    origin: Any = None  # JAX's traceback of the first call
    lanes: int = 1  # under pmap, the devices, which each array has a first axis for

    def batch_places(self, operands: Sequence[Any]) -> list[int]:
        """The arrays that are no part of the state."""
        outline = self.outline
        state = {*outline.successors, *outline.weights}
        places = (at for at, value in enumerate(operands) if hasattr(value, "shape"))
        return [at for at in places if at not in state] if outline.has_gradient else []

    def choose_loss(self, result: Any) -> None:
        """The output that is named so, or else the first single number of the forward pass."""
        from errdiag._checks.steps.results import is_named_loss

        outputs = jax.tree_util.tree_leaves_with_path(result)
        updates = max(self.outline.updates, 1)

        def preference(out: int) -> int:
            path, value = outputs[out]
            name, shape = jax.tree_util.keystr(path).lower().rstrip("']"), value.shape
            if is_named_loss(name) and math.prod(shape) <= _MOST_LOSSES:
                return 0 if name.endswith(("'loss", ".loss", "total_loss", "train_loss")) else 1
            devices = len(value.sharding.device_set) if hasattr(value, "sharding") else 1
            sizes = {1, updates, devices, self.lanes}
            return 2 if len(shape) <= 2 and sizes.issuperset(shape) else 3

        best = min(self.outline.losses, key=preference, default=None)
        self.loss = best if best is not None and preference(best) < 3 else None
        for at, name in enumerate(self.names) if self.loss is None else ():
            if is_named_loss(name) and name.endswith(".total") and at in self.outline.successors:
                self.loss, self.total = self.outline.successors[at], at
                break

    def loss_of(self, operands: Sequence[Any], outputs: Sequence[Any]) -> Loss | None:
        if self.loss is None:
            return None
        return Loss(outputs[self.loss], 0.0 if self.total is None else operands[self.total])


def names_of(operands: Sequence[Any], function: Any, args: Any, kwargs: Any) -> list[str]:
    """Such as `model.dense.kernel`. NNX, Equinox and pmap flatten what the user has passed."""
    from errdiag._values.objects import leaves_of

    arguments = _by_name(function, args, kwargs)
    for frame in _wrapping_frames():
        variables = variables_of(frame)
        outer, named = variables.get("args"), variables.get("kwargs")
        # That of nnx.cached_partial is given only the last arguments.
        if isinstance(outer, tuple) and frame.f_code.co_name != "cache_args_wrapper":
            wrapped = getattr(variables.get("self"), "__wrapped__", function)
            arguments = _by_name(wrapped, outer, named if isinstance(named, dict) else {})
    known: dict[int, str] = {}
    for name, value in reversed(arguments):
        for path, leaf in jax.tree_util.tree_leaves_with_path(value):
            known[id(leaf)] = name + jax.tree_util.keystr(path)
        known |= {id(leaf.value): leaf.path for leaf in leaves_of(value, name, in_bulk=False)}
    known |= _names_in_keras(args)
    return [known.get(id(operand), f"input {at}") for at, operand in enumerate(operands)]


def _by_name(function: Any, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    return [*zip(_parameters(function), args, strict=False), *kwargs.items()]


def _names_in_keras(args: Any) -> dict[int, str]:
    """`fit` passes the values of the model's variables, as four bare lists."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    fit = next((f for f in frames if f.f_code.co_name == "fit" and _package(f) == "keras"), None)
    if fit is None or not args or not isinstance(args[0], tuple):
        return {}
    model = variables_of(fit)["self"]
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    pairs = (zip(*pair, strict=False) for pair in zip(args[0], groups, strict=False))
    return {id(value): variable.path for pair in pairs for value, variable in pair}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _wrapping_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if _package(frame) in _WRAPPERS:
            yield frame
        elif not is_our_file(frame.f_code.co_filename):
            return
        frame = frame.f_back


def _parameters(function: Any) -> Iterator[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    yield from names
    yield from (f"args[{at}]" for at in range(len(names), sys.maxsize))
