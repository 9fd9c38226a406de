"""Names the arrays of a JAX pytree without a walk, for as long as its structure stays the same."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from errdiag._values.arrays import kind_of
from errdiag._values.objects import Leaf


class PytreeNames:
    """JAX flattens a model in a tenth of the time that a walk takes."""

    def __init__(self) -> None:
        self._form: Any = None
        self._places: list[tuple[str, int]] = []  # each path, and its array's place among JAX's

    def leaves_of(self, tree: Any) -> list[Leaf] | None:
        """None unless it is like the one that was last learned."""
        with contextlib.suppress(Exception):  # a node's own code flattens it, and compares it
            if self._form is not None:
                form, arrays = _flattened(tree)
                if form == self._form:
                    return [Leaf(path, arrays[at]) for path, at in self._places]
        return None

    def learn(self, tree: Any, walked: list[Leaf]) -> None:
        """Only if a walk has found JAX's arrays in it, and nothing else that JAX finds or hides."""
        self._form = None
        with contextlib.suppress(Exception):
            if walked and all(kind_of(leaf.value) == "jax" for leaf in walked):
                form, arrays = _flattened(tree)
                places = {id(array): at for at, array in enumerate(arrays)}
                self._places = [(path, places[id(value)]) for path, value in walked]
                self._form = form if len(walked) == len(arrays) else None


def _flattened(tree: Any) -> tuple[Any, list[Any]]:
    arrays, structure = sys.modules["jax"].tree_util.tree_flatten(tree)
    return (structure, list(map(type, arrays)), len(set(map(id, arrays)))), arrays
