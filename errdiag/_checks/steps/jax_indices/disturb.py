"""Tells whether what was read with a bad index matters: change it, and see if a result changes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from errdiag._nan.for_jax import indexing
from errdiag._nan.for_jax.hooks.primitives import CHOICES, INDEXING
from errdiag._nan.for_jax.host import HostArray
from errdiag._nan.for_jax.interpreter import Observer
from errdiag._nan.for_jax.values import Primitive, Value
from errdiag._nan.provenance import Origin, ReplayStopped
from errdiag._values.arrays import is_inexact, to_host, widened


class Disturber(Observer):
    """The interpreter's observer that notes bad indices, and alters what those on `line` read."""

    def __init__(self, line: tuple[str, int] | None = None) -> None:
        self.faults: dict[tuple[str, int] | None, Origin] = {}
        self._line = line

    def operate(self, step: Primitive, operands: list[Value], results: list[Any]) -> list[Value]:
        arrays = [operand.array for operand in operands]
        if step.name in INDEXING and indexing.is_silent(step, results[0].dtype):
            fault = indexing.describe_fault(step, arrays)
            if fault and (site := step.scope.site()).line:
                name = "fill" if indexing.lookup_of(step).fills else "clamp"
                self.faults.setdefault(site.line, Origin("index", name, False, site, example=fault))
                if site.line == self._line:
                    return [Value(_disturbed(step, arrays, results[0]))]
        # Here a value's labels only mark it as following from a choice of the model's.
        if step.name in CHOICES or any(operand.labels is not None for operand in operands):
            return [Value(result, _mark(result)) for result in results]
        if indexing.encodes_labels(step) and np.size(arrays[1]):
            return [Value(self._encode(step, *map(np.asarray, arrays), result=results[0]))]
        return list(map(Value, results))

    def _encode(self, step: Primitive, labels: Any, classes: Any, *, result: Any) -> Any:
        past = indexing.past_the_classes(labels, classes)
        if not past.any() or not (site := step.scope.site()).line:
            return result
        fault = (
            f"label {labels[past].flat[0]} is out of range for one_hot with "
            f"{int(classes.max()) + 1} classes ({past.sum():,} of {past.size:,} labels)"
        )
        self.faults.setdefault(site.line, Origin("index", "fill", False, site, example=fault))
        if site.line != self._line:
            return result
        host = HostArray.of(result)
        return host._replace(data=host.data | (past & (classes == 0))).to_device()


def harmful_indices(results_under: Callable[[Disturber], Iterable[Any]]) -> list[Origin]:
    """The lookups out of range whose values reach a result. It runs the step once for each."""

    def digest(disturber: Disturber) -> bytes:
        digest = hashlib.blake2b()
        for value in results_under(disturber):
            if is_inexact(value):
                digest.update((widened(to_host(value)) + 0.0).tobytes())  # masked, it may be -0.0
            elif getattr(getattr(value, "dtype", None), "kind", "") in ("i", "u"):
                digest.update(to_host(value).tobytes())
        return digest.digest()

    reference = digest(undisturbed := Disturber())
    faults = undisturbed.faults.items()
    harmful = [origin for line, origin in faults if digest(Disturber(line)) != reference]
    if harmful and digest(Disturber()) != reference:
        raise ReplayStopped("the step's results differ from one run to the next")
    return harmful


def _mark(result: Any) -> Any:
    return np.broadcast_to(np.uint16(1), np.shape(result))


def _disturbed(step: Primitive, operands: list[Any], result: Any) -> Any:
    host = HostArray.of(result)
    data = host.data
    spoiled = np.broadcast_to(indexing.spoiled_elements(step, operands, result.shape), result.shape)
    changed = data.copy()
    if is_inexact(data):  # unevenly, to get past a normalisation, and keeping each sign
        noise = np.random.default_rng(0).uniform(0.25, 0.75, data[spoiled].shape)
        changed[spoiled] = np.where(data[spoiled] == 0, noise, data[spoiled] * noise)
    else:
        changed[spoiled] = np.where(data[spoiled] == 0, 1, 0)
    return host._replace(data=changed).to_device()
